/* Walks a tape and the tree of columns together, appending each value to its column. */
#include "column_builder.h"

enum { PRESENT, NULL_STATE, ABSENT }; /* As in blocks/columns.py. */

INLINE bool is_string(Kind kind) {
    return kind == KIND_TEXT || kind == KIND_BYTES || kind == KIND_OTHER;
}

void columns_begin(Columns *columns) {
    for (Column *column = columns->all; column < columns->all + columns->count; column++) {
        if (is_string(column->kind) || (column->kind == KIND_LIST && column->length == ANY_LENGTH))
            *PUSH(&column->offsets, int64_t) = 0;
        PadTarget pad_target = column->pad_target;
        *PUSH(&columns->needs, size_t) =
            pad_target.length && !pad_target.cut_left ? pad_target.length : ALL_NUMBERS;
    }
}

INLINE void add_string(const Columns *columns, Column *column, const void *bytes, size_t size) {
    buffer_append(&column->values, bytes, size);
    if (column->kind == KIND_OTHER)
        buffer_append(&column->values, columns->separator, strlen(columns->separator));
    *PUSH(&column->offsets, int64_t) = column->values.size;
}

/* Appends a dummy value where a field is null or absent, so that columns stay aligned. */
static void add_placeholder(const Columns *columns, Column *column) {
    size_t width = width_of(column->kind);
    if (is_string(column->kind)) {
        const char *text = column->kind == KIND_OTHER ? columns->null : "";
        add_string(columns, column, text, strlen(text));
    } else if (column->kind != KIND_LIST) {
        memset(buffer_extend(&column->values, width), 0, width);
    } else if (column->length == ANY_LENGTH) {
        *PUSH(&column->offsets, int64_t) = column->items;
    } else {
        for (int64_t i = 0; i < column->length; i++) add_placeholder(columns, column + 1);
    }
}

/* Appends a token's numbers. Integers go into a float column only if they convert exactly. */
INLINE bool add_numbers(Column *column, const Tape *tape, const Token *token) {
    size_t size = token->length * width_of(column->kind);
    const uint8_t *data = token_data(tape, token);
    if (token->kind == column->kind) {
        buffer_append(&column->values, data, size);
        return true;
    }
    if (token->kind != KIND_INT64 || column->kind != KIND_FLOAT64 || token->inexact) return false;
    double *out = buffer_extend(&column->values, size);
    for (size_t i = 0; i < token->length; i++) out[i] = (int64_t)load64(data + 8 * i);
    return true;
}

INLINE void add_padding(Column *column, uint64_t fill, size_t size) {
    uint8_t *out = buffer_extend(&column->values, size);
    if (fill == (uint8_t)fill * 0x0101010101010101u) {
        memset(out, (uint8_t)fill, size);
        return;
    }
    for (; size >= sizeof fill; out += sizeof fill, size -= sizeof fill)
        memcpy(out, &fill, sizeof fill);
    memcpy(out, &fill, size);
}

/* Appends a list of numbers, padded or cut to the target's length. */
static bool add_padded(Column *column, PadTarget pad_target, const Tape *tape, Token *list) {
    size_t wanted = MIN(list->length, pad_target.length);
    size_t spare = (pad_target.length - wanted) * width_of(column->kind);
    size_t unwanted = pad_target.cut_left ? list->length - wanted : 0;
    if (pad_target.pad_left) add_padding(column, pad_target.fill, spare);
    EACH_ITEM(item, list) {
        if (!token_items(item)) continue;
        if (!width_of(item->kind)) return false;
        Token token = *item;
        size_t passed = MIN(unwanted, token.length);
        token.data += passed * width_of(token.kind);
        token.length = MIN(token.length - passed, wanted);
        unwanted -= passed, wanted -= token.length;
        if (!add_numbers(column, tape, &token)) return false;
    }
    if (!pad_target.pad_left) add_padding(column, pad_target.fill, spare);
    return true;
}

static void add_padded_bytes(Column *column, const uint8_t *bytes, size_t size) {
    PadTarget pad_target = column->pad_target;
    size_t wanted = MIN(size, pad_target.length), spare = pad_target.length - wanted;
    if (pad_target.pad_left) add_padding(column, pad_target.fill, spare);
    buffer_append(&column->values, bytes + (pad_target.cut_left ? size - wanted : 0), wanted);
    if (!pad_target.pad_left) add_padding(column, pad_target.fill, spare);
    *PUSH(&column->offsets, int64_t) = column->items += size;
}

static bool add_list(Columns *columns, Column *column, const Tape *tape, Token *list);
static bool add_map(Columns *columns, Column *column, const Tape *tape, Token *map);

/* Appends one value of any kind, or returns false if it does not fit the column. `token` is NULL
 * for an absent field. */
INLINE bool add_value(Columns *columns, Column *column, const Tape *tape, Token *token) {
    if (column->nullable) {
        uint8_t state = !token ? ABSENT : token->kind == KIND_NULL ? NULL_STATE : PRESENT;
        *PUSH(&column->states, uint8_t) = state;
        if (state != PRESENT) {
            add_placeholder(columns, column);
            return true;
        }
    }
    if (!token) return false;
    if (column->kind == KIND_OTHER) {
        add_string(columns, column, tape->record + token->start, token->stop - token->start);
        return true;
    }
    if (token->collapsible && token->length == 1 && column->kind != KIND_LIST) {
        token++;
        while (!token_items(token)) token++;
    }
    if (width_of(column->kind)) return width_of(token->kind) && add_numbers(column, tape, token);
    if (token->kind != column->kind) return false;
    if (token->kind == KIND_LIST) return add_list(columns, column, tape, token);
    if (token->kind == KIND_MAP) return add_map(columns, column, tape, token);
    if (column->pad_target.length)
        add_padded_bytes(column, token_data(tape, token), token->length);
    else
        add_string(columns, column, token_data(tape, token), token->length);
    return true;
}

static bool add_list(Columns *columns, Column *column, const Tape *tape, Token *list) {
    if (column->length == ANY_LENGTH)
        *PUSH(&column->offsets, int64_t) = column->items += list->length;
    else if ((size_t)column->length != list->length)
        return false;
    if (column->pad_target.length) return add_padded(column + 1, column->pad_target, tape, list);
    EACH_ITEM(item, list) {
        if (token_items(item) && !add_value(columns, column + 1, tape, item)) return false;
    }
    return true;
}

/* Appends a map's values to the child columns. Of a repeated key, the last value counts. */
static bool add_map(Columns *columns, Column *column, const Tape *tape, Token *map) {
    uint32_t parent = column - columns->all;
    EACH_PAIR(key, value, map) {
        uint32_t node = key->node; /* `tape_field` has found those of the root. */
        if (parent != ROOT && key->kind == KIND_TEXT)
            node = paths_find(&columns->paths, parent, token_data(tape, key), key->length);
        columns->all[node].latest = value;
    }
    for (Column *child = column + 1; child < column + column->extent; child += child->extent) {
        if (!add_value(columns, child, tape, child->latest)) return false;
        child->latest = NULL;
    }
    return true;
}

bool columns_add(Columns *columns, const Tape *tape) {
    return add_value(columns, columns->all, tape, token_at(tape, 0));
}

static void reserve_rest(Buffer *buffer, size_t done, size_t total) {
    if (buffer->size && !buffer->borrowed)
        buffer_reserve(buffer, buffer->size / done * (total - done));
}

void columns_reserve(Columns *columns, size_t done, size_t total) {
    for (Column *column = columns->all; column < columns->all + columns->count; column++) {
        reserve_rest(&column->values, done, total);
        reserve_rest(&column->offsets, done, total);
    }
}
