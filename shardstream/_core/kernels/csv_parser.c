/* Splits CSV rows into cells, and works out which cells are numbers. Rows are flat, so this
 * parser needs no tape. */
#include "csv_parser.h"

#include <math.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "decimal.h"
#include "utf8_check.h"

INLINE bool is_line_end(uint8_t byte) { return byte == '\n' || byte == '\r'; }

/* The lowest bit that is set marks the first such byte of the word. */
INLINE uint64_t bytes_equal(uint64_t word, uint8_t byte) {
    const uint64_t ones = 0x0101010101010101u;
    word ^= ones * byte;
    return (word - ones) & ~word & ones << 7;
}

#ifdef __x86_64__
/* Marks which of the 16 bytes from `at` are `byte`. */
INLINE __m128i matches(const uint8_t *at, uint8_t byte) {
    return _mm_cmpeq_epi8(_mm_loadu_si128((const __m128i *)at), _mm_set1_epi8(byte));
}
#endif

/* The first `delimiter` or line end. */
INLINE const uint8_t *cell_end(const uint8_t *at, const uint8_t *end, uint8_t delimiter) {
#ifdef __x86_64__
    for (; end - at >= 16; at += 16) {
        int found =
            _mm_movemask_epi8(matches(at, delimiter) | matches(at, '\n') | matches(at, '\r'));
        if (found) return at + __builtin_ctz(found);
    }
#endif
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
    bool quoted; /* Whether a quote opens any of its cells. */
} Row;

/* Reads the cell whose opening quote is at `at`. Without a closing one, its `stop` is NULL. */
INLINE Cell quoted_cell(const uint8_t *at, const uint8_t *end) {
    Cell cell = {.start = ++at, .quoted = true};
    while ((at = memchr(at, '"', end - at)) && at + 1 < end && at[1] == '"') {
        cell.escaped = true;
        at += 2;
    }
    cell.stop = at;
    return cell;
}

/* Whether an escape makes text of `byte`. Before any other byte, it is text itself. */
INLINE bool is_escapable(const Csv *csv, uint8_t byte, bool quoted) {
    if (byte == '"' || byte == csv->escape) return true;
    return !quoted && (byte == csv->delimiter || is_line_end(byte));
}

/* Whether the two bytes at `at` stand for the second of them. */
INLINE bool is_pair(const Csv *csv, const uint8_t *at, const uint8_t *end, bool quoted) {
    if (end - at < 2) return false;
    if (*at == csv->escape) return is_escapable(csv, at[1], quoted);
    return quoted && at[0] == '"' && at[1] == '"';
}

/* Reads a cell in which escapes count, from after its opening quote if it is `quoted`. Without a
 * closing one, its `stop` is NULL. */
static Cell escaped_cell(const Csv *csv, const uint8_t *at, const uint8_t *end, bool quoted) {
    Cell cell = {.start = at, .quoted = quoted};
    for (; at < end; at++) {
        if (is_pair(csv, at, end, quoted)) {
            cell.escaped = true;
            at++;
        } else if (quoted ? *at == '"' : *at == csv->delimiter || is_line_end(*at)) {
            break;
        }
    }
    cell.stop = quoted && at == end ? NULL : at;
    return cell;
}

/* Splits the row at `at` into `csv->cells`. A row with a bad quote ends with the line on which
 * that opens, so that it swallows no other rows. `escapes` says whether `csv->escape` is set. */
INLINE Row split_cells(const Csv *csv, const uint8_t *at, const uint8_t *end, bool escapes) {
    Row row = {.fault = ROW_OK};
    for (;; at++) {
        while (csv->spaced && at < end && *at == ' ') at++;
        Cell cell = {.start = at};
        if (csv->quoted && at < end && *at == '"') {
            cell = escapes ? escaped_cell(csv, at + 1, end, true) : quoted_cell(at, end);
            if (!cell.stop) return (Row){cell_end(at, end, '\n'), 0, NEVER_CLOSED, true};
            at = cell.stop + 1;
            if (at < end && *at != csv->delimiter && !is_line_end(*at))
                return (Row){cell_end(cell.start, end, '\n'), 0, CLOSED_EARLY, true};
            row.quoted = true;
        } else if (escapes && csv->escape_unquoted) {
            cell = escaped_cell(csv, at, end, false);
            at = cell.stop;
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

/* The copy of `split_cells` for all but the commonest case, which has one of its own. */
static __attribute__((noinline)) Row split_any(const Csv *csv, const uint8_t *at,
                                               const uint8_t *end) {
    return split_cells(csv, at, end, csv->escape);
}

INLINE Row split(const Csv *csv, const uint8_t *at, const uint8_t *end) {
    return UNLIKELY(csv->escape) ? split_any(csv, at, end) : split_cells(csv, at, end, false);
}

/* Whether a row has several lines, and delimiters enough for two rows. */
static bool may_join_rows(const Csv *csv, const uint8_t *at, const uint8_t *stop) {
    if (cell_end(at, stop, '\n') == stop) return false;
    size_t delimiters = 0;
    while (at < stop) delimiters += *at++ == csv->delimiter;
    return delimiters + 2 >= 2 * csv->columns;
}

/* Whether a quoted cell of the latest row holds a delimiter. */
INLINE bool encloses_delimiter(const Csv *csv) {
    const Cell *cell = ITEMS(&csv->cells, Cell);
    for (const Cell *stop = cell + csv->columns; cell < stop; cell++)
        if (cell->quoted && memchr(cell->start, csv->delimiter, cell->stop - cell->start))
            return true;
    return false;
}

/* Whether a row has several lines, each of which has a row's worth of delimiters. */
static bool joins_rows(const Csv *csv, const uint8_t *at, const uint8_t *stop) {
    if (csv->columns < 2 || !may_join_rows(csv, at, stop)) return false;
    while (at < stop) {
        const uint8_t *line = at, *line_end = cell_end(at, stop, '\n');
        size_t cells = 1;
        while (at < line_end) cells += *at++ == csv->delimiter;
        if (line < line_end && (cells < csv->columns || cells > csv->width)) return false;
        at += at < stop;
    }
    return true;
}

/* If `row` is bad or may join rows, and its first line is a good row with its quotes taken for
 * text, replaces it by that and returns true. */
static bool take_quotes_for_text(const Csv *csv, Row *row, const uint8_t *at, const uint8_t *end) {
    if (row->fault == ROW_OK && !may_join_rows(csv, at, row->stop)) return false;
    Csv unquoted = *csv;
    unquoted.quoted = false;
    Row line = split_any(&unquoted, at, end);
    *row = line.fault == ROW_OK ? line : split_any(csv, at, end);
    return line.fault == ROW_OK;
}

INLINE bool is_null(const Csv *csv, Cell cell) {
    ptrdiff_t size = cell.stop - cell.start;
    const Cell *nulls = csv->nulls;
    for (size_t i = 0; i < csv->null_count; i++)
        if (nulls[i].stop - nulls[i].start == size && !memcmp(nulls[i].start, cell.start, size))
            return true;
    return false;
}

INLINE bool equals_word(const uint8_t *at, const uint8_t *end, const char *word) {
    if ((size_t)(end - at) != strlen(word)) return false;
    while (at < end && (*at | 0x20) == *word) at++, word++;
    return at == end;
}

/* Whether the number can be stored as a double without losing what its digits say. A long
 * identifier cannot, and so stays text. */
static bool keeps_precision(const Decimal *decimal, bool scientific) {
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

/* Classifies a cell and, if it is a number, parses it into `number`. A leading zero, as in 007,
 * makes it text. */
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
        if (equals_word(at, end, "true") || equals_word(at, end, "false")) {
            decimal->digits = (*at | 0x20) == 't';
            return number->negative ? CELL_TEXT : CELL_BOOL;
        }
        bool infinite = equals_word(at, end, "inf") || equals_word(at, end, "infinity");
        number->special = infinite ? INFINITY : NAN;
        return infinite || equals_word(at, end, "nan") ? CELL_SPECIAL : CELL_TEXT;
    }
    bool scientific = at < end && (*at | 0x20) == 'e';
    if (scientific) at = read_exponent(at + 1, end, &decimal->exponent);
    if (at != end || !keeps_precision(decimal, scientific)) return CELL_TEXT;
    bool grouped = kind == CELL_POINT && !scientific && decimal->fraction_size == 3 &&
                   decimal->whole_size - 1 < 3 && *decimal->whole != '0';
    return grouped ? CELL_GROUPED : kind;
}

/* Counts a cell of the row that is about to be added to the scan. */
INLINE void add_tally(CsvScan *scan, size_t index, const uint8_t *start, const uint8_t *stop) {
    Tally *tally = ITEMS(&scan->tallies, Tally) + index;
    if (!tally->count++)
        *tally = (Tally){1, COUNT(&scan->starts, int64_t), start - scan->data, stop - scan->data};
}

static void tally_row(const Csv *csv, CsvScan *scan) {
    for (size_t column = 0; column < csv->columns; column++) {
        Cell cell = ITEMS(&csv->cells, Cell)[column];
        Number number;
        CellKind kind = is_null(csv, cell) ? CELL_NULL : read_number(cell, &number);
        add_tally(scan, CLUES + column * CELL_KINDS + kind, cell.start, cell.stop);
    }
}

INLINE uint8_t escape_of(const Csv *csv) { return csv->escape ? csv->escape : '\\'; }

/* What an unquoted cell shows of its writer, or CLUES if nothing. */
static Clue clue_in(Cell cell, uint8_t escape) {
    const uint8_t *at = memchr(cell.start, escape, cell.stop - cell.start);
    if (!at) return CLUES;
    if (memchr(cell.start, '"', at - cell.start)) return LONE_ESCAPE;
    Clue clue = DOUBLED_ESCAPE;
    for (; at < cell.stop; at++) {
        if (*at == '"') return LONE_ESCAPE;
        if (*at != escape) continue;
        if (++at == cell.stop || (*at != escape && *at != '"')) return LONE_ESCAPE;
        if (*at == '"') clue = ESCAPED_QUOTE;
    }
    return clue;
}

/* Whether a quoted cell's first quote, which may be the closing one, follows a backslash. */
static bool seems_escaped(Cell cell) {
    const uint8_t *quote = memchr(cell.start, '"', cell.stop + 1 - cell.start);
    return quote[-1] == '\\';
}

/* The first escape that may be a clue, or `end`. If none is set, that is a backslash before a
 * quote. */
static const uint8_t *find_escape(const Csv *csv, const uint8_t *at, const uint8_t *end) {
    while ((at = memchr(at, escape_of(csv), end - at))) {
        if (csv->escape || (at + 1 < end && at[1] == '"')) return at;
        at++;
    }
    return end;
}

/* Tallies the clues in a good row that holds an escape. It may overwrite `csv->cells`. */
static void tally_escapes(const Csv *csv, CsvScan *scan, const uint8_t *start,
                          const uint8_t *stop) {
    bool doubtful = false;
    for (size_t column = 0; column < csv->columns; column++) {
        Cell cell = ITEMS(&csv->cells, Cell)[column];
        Clue clue = cell.quoted ? CLUES : clue_in(cell, escape_of(csv));
        if (clue != CLUES) add_tally(scan, clue, start, stop);
        doubtful |= cell.quoted && !csv->escape && seems_escaped(cell);
    }
    if (!doubtful) return;
    Csv escaping = *csv;
    escaping.escape = escape_of(csv);
    Row other = split_any(&escaping, start, scan->end);
    if (other.fault == ROW_OK && other.stop != stop) add_tally(scan, ESCAPED_QUOTE, start, stop);
}

/* Checks each row and tallies the kinds of its cells. Blank rows are skipped. Unless the scan is
 * final, it stops before a row that may go on past the data. */
const uint8_t *csv_scan(Csv *csv, CsvScan *scan) {
    size_t size = (CLUES + csv->columns * CELL_KINDS) * sizeof(Tally);
    memset(buffer_extend(&scan->tallies, size), 0, size);
    buffer_reserve(&csv->cells, csv->columns * sizeof(Cell));
    const uint8_t *start = scan->data, *end = scan->end;
    /* One pass clears nearly all data. What follows the last line end may be half a character. */
    const uint8_t *lines_end = end;
    while (!scan->final && lines_end > start && !is_line_end(lines_end[-1])) lines_end--;
    bool all_utf8 = is_utf8(start, lines_end - start);
    const uint8_t *next_escape = csv->quoted && !csv->escape_unquoted ? start : end;

    while (start < end) {
        const uint8_t *at = start;
        while (at < end && (*at == csv->delimiter || *at == ' ' || *at == '\t')) at++;
        bool empty = at == end || is_line_end(*at);
        Row row = empty ? (Row){.stop = at, .fault = ROW_OK} : split(csv, start, end);
        bool may_close =
            row.fault == NEVER_CLOSED && (size_t)(end - start) <= scan->max_record_bytes;
        if (!scan->final && (row.stop == end || may_close)) break;
        if (!empty) {
            bool literal = UNLIKELY(csv->lenient && row.quoted) &&
                           take_quotes_for_text(csv, &row, start, end);
            if ((size_t)(row.stop - start) > scan->max_record_bytes) row.fault = ROW_TOO_LARGE;
            if (!all_utf8 && !is_utf8(start, row.stop - start)) row.fault = ROW_NOT_UTF8;
            if (row.fault == ROW_OK) {
                tally_row(csv, scan);
                if (literal) add_tally(scan, LITERAL_QUOTE, start, row.stop);
                if (csv->delimiter == '\t' && row.quoted && !csv->lenient &&
                    encloses_delimiter(csv) && joins_rows(csv, start, row.stop))
                    add_tally(scan, JOINED_ROWS, start, row.stop);
                if (next_escape <= start) next_escape = find_escape(csv, start, end);
                if (next_escape < row.stop) tally_escapes(csv, scan, start, row.stop);
                *PUSH(&scan->starts, int64_t) = start - scan->data;
            } else {
                *PUSH(&scan->bad, BadRow) = (BadRow){start - scan->data, row.fault, row.cells};
            }
        }
        start = row.stop + (row.stop < end);
    }
    return start;
}

static void add_unescaped(const Csv *csv, CsvColumn *column, Cell cell) {
    const uint8_t *copied = cell.start;
    for (const uint8_t *at = copied; at < cell.stop; at++) {
        if (!is_pair(csv, at, cell.stop, cell.quoted)) continue;
        buffer_append(&column->text, copied, at - copied);
        copied = ++at;
    }
    buffer_append(&column->text, copied, cell.stop - copied);
}

INLINE void add_undoubled(CsvColumn *column, Cell cell) {
    const uint8_t *at = cell.start, *quote;
    while (cell.escaped && (quote = memchr(at, '"', cell.stop - at))) {
        buffer_append(&column->text, at, quote + 1 - at);
        at = MIN(quote + 2, cell.stop);
    }
    buffer_append(&column->text, at, cell.stop - at);
}

/* Appends a cell to its column, or returns false if it is not of the column's type. */
INLINE bool add_cell(const Csv *csv, CsvColumn *column, Cell cell) {
    bool null = is_null(csv, cell);
    *PUSH(&column->nulls, uint8_t) = null;
    if (column->type == AS_TEXT) {
        if (null) cell = (Cell){.start = cell.start, .stop = cell.start};
        if (UNLIKELY(cell.escaped && csv->escape))
            add_unescaped(csv, column, cell);
        else
            add_undoubled(column, cell);
        *PUSH(&column->words, int64_t) = column->text.size;
        return true;
    }
    Number number = {0};
    CellKind kind = null ? CELL_INT : read_number(cell, &number);
    if (column->type == AS_INT) {
        uint64_t digits = number.decimal.digits;
        *PUSH(&column->words, uint64_t) = number.negative ? -digits : digits;
        return kind == CELL_INT || kind == CELL_WIDE;
    }
    if (column->type == AS_BOOL) {
        *PUSH(&column->words, uint8_t) = number.decimal.digits;
        return null || kind == CELL_BOOL;
    }
    if (kind == CELL_TEXT || kind == CELL_BOOL || kind == CELL_WIDE) return false;
    double value = kind == CELL_SPECIAL ? number.special : decimal_value(&number.decimal);
    *PUSH(&column->words, double) = number.negative ? -value : value;
    return true;
}

/* Splits each row, and appends its wanted cells to their columns. */
bool csv_decode(Csv *csv, const Record *rows, size_t count, CsvColumn *columns, size_t wanted) {
    const Cell *cells = buffer_reserve(&csv->cells, csv->columns * sizeof(Cell));
    for (CsvColumn *column = columns; column < columns + wanted; column++) {
        buffer_reserve(&column->words, (count + 1) * sizeof(int64_t));
        if (column->type == AS_TEXT) *PUSH(&column->words, int64_t) = 0;
    }
    for (size_t i = 0; i < count; i++) {
        prefetch(rows, i, count);
        Row row = split(csv, rows[i].start, rows[i].stop);
        if (UNLIKELY(csv->lenient && row.quoted))
            take_quotes_for_text(csv, &row, rows[i].start, rows[i].stop);
        if (row.fault != ROW_OK) return false;
        for (CsvColumn *column = columns; column < columns + wanted; column++)
            if (!add_cell(csv, column, cells[column->index])) return false;
    }
    return true;
}
