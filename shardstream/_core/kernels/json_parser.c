/* The JSON parser. It does not recurse: the token of each open list or map holds the index of
 * the one around it. */
#include "json_parser.h"

#include "decimal.h"
#include "integer_lists.h"
#include "utf8_check.h"

static const char NO_VALUE[] = NOT_JSON("expected a value");

#define TOP SIZE_MAX

enum { MOST_DIGITS = 4300 }; /* Python refuses to read a longer integer. */

typedef struct {
    Tape *tape;
    const uint8_t *at, *end;
    size_t open, depth; /* The innermost list or map, or TOP. */
} Reader;

typedef struct {
    Kind kind;
    bool inexact;
    union {
        uint64_t integer;
        double real;
    };
} Number;

/* The next byte, or 0 at the end. */
INLINE uint8_t peek(const Reader *reader) { return reader->at < reader->end ? *reader->at : 0; }

INLINE uint8_t peek_past_space(Reader *reader) {
    reader->at = skip_space(reader->at, reader->end);
    return peek(reader);
}

INLINE bool take_word(Reader *reader, const char *word) {
    size_t size = strlen(word);
    if ((size_t)(reader->end - reader->at) < size || memcmp(reader->at, word, size)) return false;
    reader->at += size;
    return true;
}

INLINE Fault read_integer(const Decimal *decimal, bool negative, Number *number) {
    if (UNLIKELY(decimal->whole_size > MOST_DIGITS))
        return "it has an integer of over 4,300 digits, which Python refuses to read";
    bool fits =
        decimal->whole_size <= SAFE_DIGITS && decimal->digits <= (uint64_t)INT64_MAX + negative;
    number->kind = fits ? KIND_INT64 : KIND_OTHER;
    number->inexact = fits && !fits_double(decimal->digits);
    number->integer = negative ? -decimal->digits : decimal->digits;
    return NULL;
}

/* Reads one number, NaN or Infinity. A float's value is computed only if it is `needed`. */
INLINE Fault read_number(Reader *reader, bool needed, Number *number) {
    bool negative = peek(reader) == '-';
    Decimal decimal = {.whole = reader->at += negative};
    reader->at = read_digits(reader->at, reader->end, &decimal.digits);
    decimal.whole_size = reader->at - decimal.whole;
    *number = (Number){.kind = KIND_FLOAT64};
    if (UNLIKELY(!decimal.whole_size)) {
        number->real = negative ? -__builtin_inf() : __builtin_inf();
        if (take_word(reader, "Infinity")) return NULL;
        number->real = __builtin_nan("");
        return !negative && take_word(reader, "NaN") ? NULL : NO_VALUE;
    }
    if (UNLIKELY(decimal.whole_size > 1 && *decimal.whole == '0'))
        return NOT_JSON("a number begins with a zero");
    if (peek(reader) != '.' && (peek(reader) | 32) != 'e')
        return read_integer(&decimal, negative, number);
    if (peek(reader) == '.') {
        decimal.fraction = reader->at + 1;
        reader->at = read_digits(decimal.fraction, reader->end, &decimal.digits);
        decimal.fraction_size = reader->at - decimal.fraction;
        if (!decimal.fraction_size) return NOT_JSON("expected a digit");
    }
    if ((peek(reader) | 32) == 'e') {
        const uint8_t *after = read_exponent(reader->at + 1, reader->end, &decimal.exponent);
        if (!after) return NOT_JSON("an exponent has no digits");
        reader->at = after;
    }
    if (needed) number->real = decimal_value(&decimal);
    number->integer |= (uint64_t)negative << 63; /* A branch on the sign would often be wrong. */
    return NULL;
}

/* Reads a number and, in a list, those that follow it. */
INLINE Fault read_numbers(Reader *reader, bool in_list) {
    Tape *tape = reader->tape;
    for (Token *token = NULL;;) {
        const uint8_t *start = reader->at;
        Number number;
        bool goes_on = token && token->kind == KIND_FLOAT64;
        Fault fault = read_number(reader, (goes_on ? token->length : 0) < tape->needed, &number);
        if (fault) return fault;
        if (!token || token->kind != number.kind || token->kind == KIND_OTHER)
            token = tape_add(tape, number.kind);
        buffer_append(&tape->values, &number.integer, sizeof number.integer);
        token->inexact |= number.inexact;
        bool more = in_list && peek(reader) == ',';
        if (more && cpu.avx2 && number.kind == KIND_INT64 && reader->at - start <= 8)
            reader->at = take_integers(tape, token, reader->at, reader->end);
        token->length = (tape->values.size - token->data) / sizeof number.integer;
        if (!more) return NULL;
        const uint8_t *next = skip_space(reader->at + 1, reader->end);
        /* One range holds the digits and the minus, so there is no branch on the sign. */
        if (next == reader->end || *next < '-' || *next > '9') return NULL;
        reader->at = next;
    }
}

INLINE Fault read_string(Reader *reader) {
    const uint8_t *at = reader->at; /* A copy, so that the reader can stay in registers. */
    Fault fault = json_string(reader->tape, &at, reader->end);
    reader->at = at;
    return fault;
}

INLINE bool in_map(const Reader *reader) {
    return token_at(reader->tape, reader->open)->kind == KIND_MAP;
}

/* Reads a string, null, a boolean or a number (in a list, the numbers that follow it too). */
INLINE Fault read_scalar(Reader *reader) {
    Tape *tape = reader->tape;
    uint8_t first = peek(reader);
    if (first == '"') return read_string(reader);
    if (first < 'a') return read_numbers(reader, reader->open != TOP && !in_map(reader));
    if (take_word(reader, "null")) {
        tape_add(tape, KIND_NULL);
    } else if (take_word(reader, "true") || take_word(reader, "false")) {
        tape_add(tape, KIND_BOOL)->length = 1;
        *PUSH(&tape->values, uint8_t) = first == 't';
    } else {
        return NO_VALUE;
    }
    return NULL;
}

INLINE Fault read_key(Reader *reader) {
    if (peek_past_space(reader) != '"') return NOT_JSON("expected a key in double quotes");
    Fault fault = read_string(reader);
    if (fault) return fault;
    if (reader->depth == 1)
        tape_field(reader->tape, token_at(reader->tape, token_count(reader->tape) - 1));
    if (peek_past_space(reader) != ':') return NOT_JSON("expected ':'");
    reader->at++;
    return NULL;
}

/* Closes every list and map that ends here. */
INLINE void read_closers(Reader *reader) {
    while (reader->open != TOP && peek_past_space(reader) == (in_map(reader) ? '}' : ']')) {
        Token *token = tape_close(reader->tape, reader->open);
        token->stop = ++reader->at - reader->tape->record;
        reader->open = token->data;
        reader->depth--;
    }
}

/* Reads one whole value. Each turn of the loop reads a scalar or an opening bracket, then any
 * closing brackets, then the comma and the key that lead to the next item. */
INLINE Fault read_value(Reader *reader) {
    Tape *tape = reader->tape;
    for (Fault fault;;) {
        uint8_t first = peek_past_space(reader);
        size_t index = token_count(tape), start = reader->at - tape->record;
        bool opens = first == '[' || first == '{';
        if (opens) {
            if (++reader->depth > tape->max_depth) return TOO_DEEP;
            tape_add(tape, first == '[' ? KIND_LIST : KIND_MAP)->data = reader->open;
            reader->open = index;
            reader->at++;
        } else if ((fault = read_scalar(reader))) {
            return fault;
        }
        token_at(tape, index)->start = start;
        token_at(tape, index)->stop = reader->at - tape->record;
        read_closers(reader);
        if (reader->open == TOP) return NULL;
        if (reader->open != index) {
            if (peek(reader) != ',')
                return in_map(reader) ? NOT_JSON("expected ',' or '}'")
                                      : NOT_JSON("expected ',' or ']'");
            reader->at++;
        }
        if (in_map(reader) && (fault = read_key(reader))) return fault;
    }
}

Fault json_parse(Tape *tape, const uint8_t **cursor, const uint8_t *end) {
    const uint8_t *start = *cursor;
    Reader reader = {tape, start, end, TOP, 0};
    tape_begin(tape, start);
    Fault fault = read_value(&reader);
    *cursor = reader.at;
    if (!fault) return is_utf8(start, reader.at - start) ? NULL : NOT_UTF8;
    tape->fault = reader.at;
    return fault;
}
