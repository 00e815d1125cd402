/* The tape: one record, parsed into a flat array of tokens.
 *
 * Each format has one parser, which writes a tape. Indexing (field_survey.h) and decoding
 * (column_builder.h) only read tapes, so they work for every format. */
#pragma once

#include "path_tree.h"

/* OTHER is a value that no column holds, such as a big integer. */
#define KINDS(each)                                                                      \
    each(NULL) each(BOOL) each(INT64) each(FLOAT64) each(FLOAT32) each(TEXT) each(BYTES) \
        each(LIST) each(MAP) each(OTHER)

#define ENUMERATE(name) KIND_##name,
typedef enum { KINDS(ENUMERATE) KIND_COUNT } Kind;

/* The bytes in one number, or 0 for a kind that is not a number. */
INLINE size_t width_of(Kind kind) {
    static const uint8_t widths[KIND_COUNT] = {
        [KIND_BOOL] = 1, [KIND_INT64] = 8, [KIND_FLOAT64] = 8, [KIND_FLOAT32] = 4};
    return widths[kind];
}

/* One value, or several neighbouring numbers of one kind in a list. A list's token is followed
 * by the tokens of its items, and a map's by those of its keys and values in turn. */
typedef struct {
    uint8_t kind;
    bool stored;        /* Its data is in `Tape.values`, not in the record. */
    bool inexact;       /* It has an integer that a double cannot hold. */
    bool surrogate;     /* It is text with a lone surrogate. */
    bool collapsible;   /* It is a list that, if it has one item, may stand for that item. */
    bool empty;         /* It is no item, and only gives the kind of its empty list. */
    uint32_t node;      /* For the reader of the tape: the path that this key leads to. */
    size_t length;      /* Its numbers, a string's bytes or a list's items. */
    size_t extent;      /* Its tokens, counting itself. */
    size_t data;        /* Where its numbers or bytes begin. */
    size_t start, stop; /* Its bytes in the record. Optional for keys and list items. */
} Token;

#define ALL_NUMBERS (SIZE_MAX >> 8)

typedef struct {
    Buffer tokens, values;
    const uint8_t *record;
    const uint8_t *readable; /* Vectors may load bytes past the record's end, up to here. */
    size_t max_depth;
    const Paths *wanted;  /* The fields being decoded, or NULL in a scan. */
    const size_t *needs;  /* The value of `needed` for each wanted field. */
    size_t needed;        /* How many of a list's numbers to convert. The rest only get space. */
    const uint8_t *fault; /* Where parsing failed, if the parser can tell. */
    Paths scratch;        /* Working memory for the parser. */
} Tape;

INLINE void tape_begin(Tape *tape, const uint8_t *record) {
    tape->tokens.size = tape->values.size = 0;
    tape->record = record;
    tape->needed = tape->wanted ? tape->needs[ROOT] : 0;
    tape->fault = NULL;
}

INLINE Token *token_at(const Tape *tape, size_t index) {
    return ITEMS(&tape->tokens, Token) + index;
}

INLINE size_t token_count(const Tape *tape) { return COUNT(&tape->tokens, Token); }

INLINE const uint8_t *token_data(const Tape *tape, const Token *token) {
    return (token->stored ? tape->values.data : tape->record) + token->data;
}

/* How many list items the token stands for. */
INLINE size_t token_items(const Token *token) {
    return width_of(token->kind) ? token->length : !token->empty;
}

#define EACH_ITEM(item, list) \
    for (Token *item = (list) + 1; item < (list) + (list)->extent; item += item->extent)

#define EACH_PAIR(key, value, map)       \
    for (Token *key = (map) + 1, *value; \
         key < (map) + (map)->extent && (value = key + key->extent); key = value + value->extent)

/* Adds a token for data that will be appended to `values`. The pointer is valid until the next
 * token is added. */
INLINE Token *tape_add(Tape *tape, Kind kind) {
    Token *token = PUSH(&tape->tokens, Token);
    *token = (Token){.kind = kind, .stored = true, .extent = 1, .data = tape->values.size};
    return token;
}

/* Adds a token for numbers or bytes that can be used where they lie in the record. */
INLINE Token *tape_refer(Tape *tape, Kind kind, const uint8_t *data, size_t length) {
    Token *token = PUSH(&tape->tokens, Token);
    *token = (Token){.kind = kind, .length = length, .extent = 1, .data = data - tape->record};
    return token;
}

/* Begins a list or a map, and returns its index. */
INLINE size_t tape_open(Tape *tape, Kind kind) {
    tape_add(tape, kind);
    return token_count(tape) - 1;
}

/* Ends the list or map that `tape_open` began, and counts a list's items. */
INLINE Token *tape_close(Tape *tape, size_t index) {
    Token *token = token_at(tape, index);
    token->extent = token_count(tape) - index;
    if (token->kind == KIND_LIST) {
        EACH_ITEM(item, token) token->length += token_items(item);
    }
    return token;
}

/* Called when the value of this top-level key comes next. While decoding, it finds the key's
 * column and sets `needed`, so that the parser converts no numbers that will be dropped. */
INLINE void tape_field(Tape *tape, Token *key) {
    if (!tape->wanted) return;
    key->node = paths_find(tape->wanted, ROOT, token_data(tape, key), key->length);
    tape->needed = key->node == ROOT ? 0 : tape->needs[key->node];
}
