#include "csv.h"

#include <math.h>

#include "decimal.h"
#include "utf8.h"

INLINE bool is_line_end(uint8_t byte) { return byte == '\n' || byte == '\r'; }

/* The lowest bit that is set marks the first such byte of the word. */
INLINE uint64_t bytes_equal(uint64_t word, uint8_t byte) {
    const uint64_t ones = 0x0101010101010101u;
    word ^= ones * byte;
    return (word - ones) & ~word & ones << 7;
}

/* The first `delimiter` or line end. */
INLINE const uint8_t *cell_end(const uint8_t *at, const uint8_t *end, uint8_t delimiter) {
    for (; end - at >= 8; at += 8) {
        uint64_t word = load64(at);
        uint64_t found =
            bytes_equal(word, delimiter) | bytes_equal(word, '\n') | bytes_equal(word, '\r');
        if (found) return at + __builtin_ctzll(found) / 8;
    }
    while (at < end && *at != delimiter && !is_line_end(*at)) at++;
    return at;
}

typedef struct {
    const uint8_t *stop; /* Its line end, or the end of the data. */
    size_t cells;
    RowFault fault;
} Row;

/* Reads the cell whose opening quote is at `at`. Without a closing one, its `stop` is NULL. */
INLINE Cell quoted_cell(const uint8_t *at, const uint8_t *end) {
    Cell cell = {.start = ++at};
    while ((at = memchr(at, '"', end - at)) && at + 1 < end && at[1] == '"') {
        cell.escaped = true;
        at += 2;
    }
    cell.stop = at;
    return cell;
}

/* A row with a bad quote ends with the line on which it opens, so that it swallows no others. */
INLINE Row split(const Csv *csv, const uint8_t *at, const uint8_t *end) {
    Row row = {.fault = SOUND};
    for (;; at++) {
        while (csv->spaced && at < end && *at == ' ') at++;
        Cell cell = {.start = at};
        if (csv->quoted && at < end && *at == '"') {
            cell = quoted_cell(at, end);
            if (!cell.stop) return (Row){cell_end(at, end, '\n'), 0, NEVER_CLOSED};
            at = cell.stop + 1;
            if (at < end && *at != csv->delimiter && !is_line_end(*at))
                return (Row){cell_end(cell.start, end, '\n'), 0, CLOSED_EARLY};
        } else {
            at = cell.stop = cell_end(at, end, csv->delimiter);
        }
        if (row.cells < csv->columns)
            ITEMS(&csv->cells, Cell)[row.cells] = cell;
        else if (cell.start != cell.stop)
            row.fault = WRONG_WIDTH;
        row.cells++;
        if (at == end || *at != csv->delimiter) break;
    }
    if (row.cells < csv->columns || row.cells > csv->width) row.fault = WRONG_WIDTH;
    row.stop = at;
    return row;
}

INLINE bool is_null(const Csv *csv, Cell cell) {
    ptrdiff_t size = cell.stop - cell.start;
    const Cell *nulls = csv->nulls;
    for (size_t i = 0; i < csv->null_count; i++)
        if (nulls[i].stop - nulls[i].start == size && !memcmp(nulls[i].start, cell.start, size))
            return true;
    return false;
}

INLINE bool spells(const uint8_t *at, const uint8_t *end, const char *word) {
    if ((size_t)(end - at) != strlen(word)) return false;
    while (at < end && (*at | 0x20) == *word) at++, word++;
    return at == end;
}

/* Whether the nearest double says as much as the digits do. */
static bool survives(const Decimal *decimal, bool scientific) {
    size_t count = decimal->whole_size + decimal->fraction_size, first = 0, stop = count;
    const size_t always_held = 15;
    if (count <= always_held && !scientific) return true;
    while (first < stop && digit_at(decimal, first) == '0') first++;
    while (first < stop && digit_at(decimal, stop - 1) == '0') stop--;
    if (first == stop) return true;
    if (stop - first > SAFE_DIGITS) return false;
    if (!scientific && decimal->whole_size > always_held) {
        uint64_t whole = 0;
        read_digits(decimal->whole, decimal->whole + decimal->whole_size, &whole);
        return decimal->whole_size <= SAFE_DIGITS && fits_double(whole);
    }
    int64_t magnitude = decimal->exponent + (int64_t)decimal->whole_size - (int64_t)first;
    if (-300 < magnitude && magnitude < 300) return true;
    double value = decimal_value(decimal);
    return value != 0 && isfinite(value);
}

typedef struct {
    bool negative;
    Decimal decimal;
    double special;
} Number;

INLINE CellKind kind_of_integer(const Number *number) {
    uint64_t digits = number->decimal.digits;
    if (number->decimal.whole_size > SAFE_DIGITS || digits > (uint64_t)INT64_MAX + number->negative)
        return CELL_TEXT;
    if (number->negative && !digits) return CELL_FLOAT;
    return fits_double(digits) ? CELL_INT : CELL_WIDE;
}

INLINE CellKind read_number(Cell cell, Number *number) {
    const uint8_t *at = cell.start, *end = cell.stop;
    while (at < end && *at == ' ') at++;
    while (at < end && end[-1] == ' ') end--;
    *number = (Number){.negative = at < end && *at == '-'};
    Decimal *decimal = &number->decimal;
    decimal->whole = at += number->negative;
    at = read_digits(at, end, &decimal->digits);
    decimal->whole_size = at - decimal->whole;
    if (decimal->whole_size > 1 && *decimal->whole == '0') return CELL_TEXT;
    if (at == end) return decimal->whole_size ? kind_of_integer(number) : CELL_TEXT;

    CellKind kind = *at == '.' ? CELL_POINT : *at == ',' ? CELL_COMMA : CELL_FLOAT;
    if (kind != CELL_FLOAT) {
        decimal->fraction = at + 1;
        at = read_digits(at + 1, end, &decimal->digits);
        decimal->fraction_size = at - decimal->fraction;
    }
    if (!decimal->whole_size && !decimal->fraction_size) {
        if (kind != CELL_FLOAT) return CELL_TEXT;
        bool infinite = spells(at, end, "inf") || spells(at, end, "infinity");
        number->special = infinite ? INFINITY : NAN;
        return infinite || spells(at, end, "nan") ? CELL_SPECIAL : CELL_TEXT;
    }
    bool scientific = at < end && (*at | 0x20) == 'e';
    if (scientific) at = read_exponent(at + 1, end, &decimal->exponent);
    if (at != end || !survives(decimal, scientific)) return CELL_TEXT;
    bool grouped = kind == CELL_POINT && !scientific && decimal->fraction_size == 3 &&
                   decimal->whole_size - 1 < 3 && *decimal->whole != '0';
    return grouped ? CELL_GROUPED : kind;
}

static void tally_row(const Csv *csv, CsvScan *scan) {
    int64_t record = COUNT(&scan->starts, int64_t);
    for (size_t column = 0; column < csv->columns; column++) {
        Cell cell = ITEMS(&csv->cells, Cell)[column];
        Number number;
        CellKind kind = is_null(csv, cell) ? CELL_NULL : read_number(cell, &number);
        Tally *tally = ITEMS(&scan->tallies, Tally) + column * CELL_KINDS + kind;
        if (!tally->count++)
            *tally = (Tally){1, record, cell.start - scan->data, cell.stop - scan->data};
    }
}

const uint8_t *csv_scan(Csv *csv, CsvScan *scan) {
    size_t size = csv->columns * CELL_KINDS * sizeof(Tally);
    memset(buffer_extend(&scan->tallies, size), 0, size);
    buffer_reserve(&csv->cells, csv->columns * sizeof(Cell));
    const uint8_t *start = scan->data, *end = scan->end;
    /* One pass clears nearly all data. What follows the last line end may be half a character. */
    const uint8_t *lines_end = end;
    while (!scan->final && lines_end > start && !is_line_end(lines_end[-1])) lines_end--;
    bool all_utf8 = is_utf8(start, lines_end - start);

    while (start < end) {
        const uint8_t *at = start;
        while (at < end && (*at == csv->delimiter || *at == ' ' || *at == '\t')) at++;
        bool empty = at == end || is_line_end(*at);
        Row row = empty ? (Row){at, 0, SOUND} : split(csv, start, end);
        bool may_close =
            row.fault == NEVER_CLOSED && (size_t)(end - start) <= scan->max_record_bytes;
        if (!scan->final && (row.stop == end || may_close)) break;
        if (!empty) {
            if ((size_t)(row.stop - start) > scan->max_record_bytes) row.fault = ROW_TOO_LARGE;
            if (!all_utf8 && !is_utf8(start, row.stop - start)) row.fault = ROW_NOT_UTF8;
            if (row.fault == SOUND) {
                tally_row(csv, scan);
                *PUSH(&scan->starts, int64_t) = start - scan->data;
            } else {
                *PUSH(&scan->bad, BadRow) = (BadRow){start - scan->data, row.fault, row.cells};
            }
        }
        start = row.stop + (row.stop < end);
    }
    return start;
}

INLINE void add_text(CsvColumn *column, Cell cell) {
    const uint8_t *at = cell.start, *quote;
    while (cell.escaped && (quote = memchr(at, '"', cell.stop - at))) {
        buffer_append(&column->text, at, quote + 1 - at);
        at = MIN(quote + 2, cell.stop);
    }
    buffer_append(&column->text, at, cell.stop - at);
    *PUSH(&column->words, int64_t) = column->text.size;
}

INLINE bool add_cell(const Csv *csv, CsvColumn *column, Cell cell) {
    bool null = is_null(csv, cell);
    *PUSH(&column->nulls, uint8_t) = null;
    if (column->type == AS_TEXT) {
        add_text(column, null ? (Cell){cell.start, cell.start, false} : cell);
        return true;
    }
    Number number = {0};
    CellKind kind = null ? CELL_INT : read_number(cell, &number);
    if (column->type == AS_INT) {
        uint64_t digits = number.decimal.digits;
        *PUSH(&column->words, uint64_t) = number.negative ? -digits : digits;
        return kind == CELL_INT || kind == CELL_WIDE;
    }
    if (kind == CELL_TEXT || kind == CELL_WIDE) return false;
    double value = kind == CELL_SPECIAL ? number.special : decimal_value(&number.decimal);
    *PUSH(&column->words, double) = number.negative ? -value : value;
    return true;
}

bool csv_decode(Csv *csv, const Record *rows, size_t count, CsvColumn *columns, size_t wanted) {
    const Cell *cells = buffer_reserve(&csv->cells, csv->columns * sizeof(Cell));
    for (CsvColumn *column = columns; column < columns + wanted; column++) {
        buffer_reserve(&column->words, (count + 1) * sizeof(int64_t));
        if (column->type == AS_TEXT) *PUSH(&column->words, int64_t) = 0;
    }
    for (size_t i = 0; i < count; i++) {
        prefetch(rows, i, count);
        if (split(csv, rows[i].start, rows[i].stop).fault != SOUND) return false;
        for (CsvColumn *column = columns; column < columns + wanted; column++)
            if (!add_cell(csv, column, cells[column->index])) return false;
    }
    return true;
}
