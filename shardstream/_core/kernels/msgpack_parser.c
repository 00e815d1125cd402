/* The MessagePack dialect: objects laid end to end, each of them a record.
 *
 * The arrays and tuples that shardstream writes (see formats/msgpack_values.py) go onto the tape
 * as maps whose keys begin with MARK. A user's key that begins so never gets a column. */
#include <stdio.h>

#include "decimal.h"
#include "dialect.h"
#include "utf8_check.h"

#define MARK "ss\1"
enum { SHARDSTREAM_EXTENSION = 83, TIMESTAMP = 255, MARK_SIZE = 3, DEEPEST = 1000 };

static const char CUT[] = "the file is cut short within it, or a length in it is damaged";
static const char UNUSED[] =
    "it is damaged, or is not MessagePack: it has the byte 0xc1 for a value";
static const char TUPLE[] = "\xD6\x53" MARK "t";

typedef struct {
    Tape *tape;
    const uint8_t *at, *end;
    Fault soft_fault; /* It makes the record bad, but does not hide where it ends. */
} Reader;

/* Takes `size` bytes, or returns NULL. */
INLINE const uint8_t *take(Reader *reader, uint64_t size) {
    if (UNLIKELY((size_t)(reader->end - reader->at) < size)) return NULL;
    return (reader->at += size) - size;
}

INLINE uint64_t big_endian(const uint8_t *at, size_t size) {
    uint64_t word = 0;
    memcpy(&word, at, size);
    return __builtin_bswap64(word) >> (64 - 8 * size);
}

/* The 1, 2, 4 or 8 bytes that follow, by `power` of two. */
INLINE bool take_unsigned(Reader *reader, int power, uint64_t *value) {
    bool can_load_8 = reader->end - reader->at >= 8;
    const uint8_t *at = take(reader, 1u << power);
    if (!at) return false;
    *value =
        LIKELY(can_load_8) ? big_endian(at, 8) >> (64 - (8 << power)) : big_endian(at, 1u << power);
    return true;
}

INLINE bool is_number(uint8_t type) {
    return type < 0x80 || type >= 0xE0 || (0xCA <= type && type <= 0xD3);
}

/* Reads a number as the bits of an int64 or a double, and returns its kind, or KIND_NULL if it
 * is cut short. */
INLINE Kind read_number(Reader *reader, uint64_t *bits) {
    uint8_t type = *reader->at++;
    if (type < 0x80 || type >= 0xE0) return *bits = (int8_t)type, KIND_INT64;
    int power = type & 3, unused = 64 - (8 << power);
    if (!take_unsigned(reader, power, bits)) return KIND_NULL;
    if (type >= 0xD0) return *bits = (int64_t)(*bits << unused) >> unused, KIND_INT64;
    if (type >= 0xCC) return *bits > INT64_MAX ? KIND_OTHER : KIND_INT64;
    if (type == 0xCA) {
        float narrow;
        memcpy(&narrow, bits, sizeof narrow);
        double wide = narrow;
        memcpy(bits, &wide, sizeof wide);
    }
    return KIND_FLOAT64;
}

/* Reads up to `*left` numbers of one kind into one token, and subtracts their count from
 * `*left`. */
INLINE Fault read_numbers(Reader *shared, uint64_t *left) {
    Reader reader = *shared; /* A copy, so that it can stay in registers. */
    uint64_t bits, count = 0, most = MIN(*left, 1024), wide = 0;
    Kind kind = read_number(&reader, &bits);
    if (kind == KIND_NULL) return CUT;
    Token *token = tape_add(reader.tape, kind);
    uint8_t *out = buffer_reserve(&reader.tape->values, most * sizeof bits);
    do {
        memcpy(out + count++ * sizeof bits, &bits, sizeof bits);
        if (kind == KIND_INT64) wide |= !fits_double((int64_t)bits < 0 ? -bits : bits);
        shared->at = reader.at;
    } while (count < most && kind != KIND_OTHER && reader.at < reader.end &&
             is_number(*reader.at) && read_number(&reader, &bits) == kind);
    reader.tape->values.size += count * sizeof bits;
    token->length = count;
    token->inexact = wide;
    *left -= count;
    return NULL;
}

static bool is_utf8_but_for_surrogates(const uint8_t *start, const uint8_t *end) {
    for (const uint8_t *at = start; end - at >= 3; at++) {
        if (at[0] != 0xED || (at[1] & 0xE0) != 0xA0 || (at[2] & 0xC0) != 0x80) continue;
        if (!is_utf8(start, at - start)) return false;
        start = at + 3;
    }
    return is_utf8(start, end - start);
}

INLINE Fault read_string(Reader *reader, Kind kind, uint64_t size) {
    const uint8_t *data = take(reader, size);
    if (!data) return CUT;
    Token *token = tape_refer(reader->tape, kind, data, size);
    if (kind == KIND_TEXT && !reader->tape->wanted && !is_utf8(data, size)) {
        token->surrogate = true;
        if (!is_utf8_but_for_surrogates(data, data + size))
            reader->soft_fault =
                "it has a string that is not UTF-8. Write bytes as MessagePack's bin type";
    }
    return NULL;
}

/* Tells the tape of a key that was just read, if it is one of the record's own (`depth` is 1). */
INLINE void end_key(Tape *tape, Token *key, size_t depth) {
    if (depth == 1 && key->kind == KIND_TEXT) tape_field(tape, key);
}

static void add_key(Tape *tape, const char *key, size_t size, size_t depth) {
    tape_add(tape, KIND_TEXT)->length = size;
    buffer_append(&tape->values, key, size);
    end_key(tape, token_at(tape, token_count(tape) - 1), depth);
}

/* Writes a stored array as a map: its bytes, under the name of its layout, and a list whose only
 * use is to give the number of rows. Returns false if the array is damaged. */
static bool add_array(Tape *tape, const uint8_t *data, const uint8_t *end, size_t depth) {
    const uint8_t *layout_end = memchr(data, '\n', end - data);
    size_t counted = data[MARK_SIZE] == 'a' ? sizeof(uint64_t) : 0;
    if (!layout_end || (size_t)(end - layout_end) <= counted || !is_utf8(data, layout_end - data))
        return false;
    const uint8_t *values = layout_end + 1 + counted;
    size_t map = tape_open(tape, KIND_MAP);
    end_key(tape, tape_refer(tape, KIND_TEXT, data, layout_end - data), depth);
    tape_refer(tape, KIND_BYTES, values, end - values);
    if (counted) {
        add_key(tape, MARK "n", MARK_SIZE + 1, depth);
        tape_add(tape, KIND_LIST)->length = load64(layout_end + 1);
    }
    tape_close(tape, map);
    return true;
}

static bool is_timestamp(const uint8_t *data, uint64_t size) {
    if (size != 8 && size != 12) return size == 4;
    return big_endian(data, 4) >> (size == 8 ? 2 : 0) < 1000000000;
}

/* Reads an extension value. shardstream's arrays get columns; any other is checked and left as
 * OTHER, for Python to decode. */
static Fault read_extension(Reader *reader, uint64_t size, size_t depth) {
    const uint8_t *code = take(reader, 1 + size);
    if (!code) return CUT;
    const uint8_t *data = code + 1;
    if (*code == SHARDSTREAM_EXTENSION && size > MARK_SIZE && !memcmp(data, MARK, MARK_SIZE - 1)) {
        uint8_t letter = data[MARK_SIZE];
        if (memcmp(data, MARK, MARK_SIZE))
            reader->soft_fault = "a newer version of shardstream wrote it. Upgrade to read it";
        else if ((letter == 'a' || letter == 's') &&
                 add_array(reader->tape, data, data + size, depth + 1))
            return NULL;
        else if (letter != 'i')
            reader->soft_fault = "an array or a tuple in it is damaged";
    } else if (*code > 127 && !(*code == TIMESTAMP && is_timestamp(data, size))) {
        reader->soft_fault = "it has a damaged timestamp, or an extension of a reserved type";
    }
    tape_add(reader->tape, KIND_OTHER);
    return NULL;
}

static Fault read_value(Reader *reader, size_t depth);

static Fault read_tuple(Reader *reader, uint64_t count, size_t depth) {
    size_t map = tape_open(reader->tape, count ? KIND_MAP : KIND_OTHER);
    for (uint64_t i = 0; i < count; i++) {
        char key[32] = {MARK[0], MARK[1], MARK[2], 't', '0' + i % 10};
        int digits = i < 10 ? 1 : sprintf(key + MARK_SIZE + 1, "%lu", (unsigned long)i);
        add_key(reader->tape, key, MARK_SIZE + 1 + digits, depth);
        Fault fault = read_value(reader, depth);
        if (fault) return fault;
    }
    tape_close(reader->tape, map);
    return NULL;
}

/* Reads a list or, if its first item is the tuple marker, a tuple. */
static Fault read_list(Reader *reader, uint64_t count, size_t depth) {
    size_t left = reader->end - reader->at, marked = sizeof TUPLE - 1;
    if (count > left) return CUT;
    if (count && left >= marked && !memcmp(reader->at, TUPLE, marked)) {
        reader->at += marked;
        return read_tuple(reader, count - 1, depth);
    }
    size_t list = tape_open(reader->tape, KIND_LIST);
    while (count) {
        bool numbers = reader->at < reader->end && is_number(*reader->at);
        Fault fault = numbers ? read_numbers(reader, &count) : (count--, read_value(reader, depth));
        if (fault) return fault;
    }
    tape_close(reader->tape, list);
    return NULL;
}

/* Reads `count` keys and values, and flags a key that a Python dict cannot have. */
static Fault read_map(Reader *reader, uint64_t count, size_t depth) {
    Tape *tape = reader->tape;
    if (count > (size_t)(reader->end - reader->at)) return CUT;
    size_t map = tape_open(tape, KIND_MAP);
    while (count--) {
        size_t index = token_count(tape);
        Fault fault = read_value(reader, depth);
        if (fault) return fault;
        Token *key = token_at(tape, index);
        uint8_t type = tape->record[key->start];
        if (key->kind == KIND_LIST || type >> 4 == 0x8 || type == 0xDE || type == 0xDF)
            reader->soft_fault = "it has a list or a map for a key, which a dict cannot have";
        if (key->kind == KIND_TEXT && key->length >= MARK_SIZE &&
            !memcmp(token_data(tape, key), MARK, MARK_SIZE))
            key->kind = KIND_OTHER;
        end_key(tape, key, depth);
        if ((fault = read_value(reader, depth))) return fault;
    }
    tape_close(tape, map);
    return NULL;
}

INLINE Fault read_container(Reader *reader, bool map, uint64_t count, size_t depth) {
    if (depth >= MIN(reader->tape->max_depth, DEEPEST)) return TOO_DEEP;
    return map ? read_map(reader, count, depth + 1) : read_list(reader, count, depth + 1);
}

/* Reads the next value, whose first byte gives its type. */
INLINE Fault read_typed(Reader *reader, size_t depth) {
    uint64_t size = 1;
    if (is_number(*reader->at)) return read_numbers(reader, &size);
    uint8_t type = *reader->at++;
    switch (type) {
        case 0x80 ... 0x9F:
            return read_container(reader, type < 0x90, type & 15, depth);
        case 0xA0 ... 0xBF:
            return read_string(reader, KIND_TEXT, type & 31);
        case 0xC0:
            return tape_add(reader->tape, KIND_NULL), NULL;
        case 0xC2 ... 0xC3:
            tape_add(reader->tape, KIND_BOOL)->length = 1;
            *PUSH(&reader->tape->values, uint8_t) = type & 1;
            return NULL;
        case 0xC4 ... 0xC6:
            return take_unsigned(reader, type - 0xC4, &size) ? read_string(reader, KIND_BYTES, size)
                                                             : CUT;
        case 0xC7 ... 0xC9:
            return take_unsigned(reader, type - 0xC7, &size) ? read_extension(reader, size, depth)
                                                             : CUT;
        case 0xD4 ... 0xD8:
            return read_extension(reader, 1u << (type - 0xD4), depth);
        case 0xD9 ... 0xDB:
            return take_unsigned(reader, type - 0xD9, &size) ? read_string(reader, KIND_TEXT, size)
                                                             : CUT;
        case 0xDC ... 0xDF:
            if (!take_unsigned(reader, 1 + (type & 1), &size)) return CUT;
            return read_container(reader, type >= 0xDE, size, depth);
        default:
            return UNUSED;
    }
}

/* Reads a value and notes its bytes in its token. `depth` counts the lists and maps around it. */
static Fault read_value(Reader *reader, size_t depth) {
    Tape *tape = reader->tape;
    if (reader->at == reader->end) return CUT;
    size_t index = token_count(tape), start = reader->at - tape->record;
    Fault fault = read_typed(reader, depth);
    if (fault) return fault;
    token_at(tape, index)->start = start;
    token_at(tape, index)->stop = reader->at - tape->record;
    return NULL;
}

static Fault parse(Tape *tape, const uint8_t *start, const uint8_t *stop) {
    Reader reader = {tape, start, stop, NULL};
    tape_begin(tape, start);
    Fault fault = read_value(&reader, 0);
    return fault ? fault : reader.soft_fault;
}

/* Scans objects. Nothing marks where one begins, so the scan cannot go on past an object whose
 * end is unknown. */
static const uint8_t *scan_objects(Scan *scan) {
    const uint8_t *start = scan->data;
    while (start < scan->end) {
        Reader reader = {&scan->tape, start, scan->end, NULL};
        tape_begin(&scan->tape, start);
        Fault fault = read_value(&reader, 0);
        if (fault && fault != CUT) scan->fatal = fault;
        if (scan->fatal || (fault && !scan->final)) break;
        const uint8_t *stop = fault ? scan->end : reader.at;
        scan_record(scan, start, stop, fault ? fault : reader.soft_fault);
        start = stop;
    }
    return start;
}

const Dialect msgpack_dialect = {"msgpack", scan_objects, parse, "\xC0", ""};
