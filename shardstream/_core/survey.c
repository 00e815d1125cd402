#include "survey.h"

#define BIT(kind) ((uint64_t)1 << (kind))

/* It moves when a path is added. */
INLINE Seen *seen_at(const Survey *survey, uint32_t node) {
    return ITEMS(&survey->seen, Seen) + node;
}

void survey_clear(Survey *survey) {
    paths_clear(&survey->paths);
    paths_add(&survey->paths, ROOT, NULL, 0);
    survey->seen.size = 0;
    *PUSH(&survey->seen, Seen) = (Seen){.shortest = UINT64_MAX};
}

/* Returns ROOT if the path would be past a limit. */
static uint32_t add_path(Survey *survey, uint32_t parent, const uint8_t *name, size_t size) {
    Seen *above = seen_at(survey, parent), *owner = seen_at(survey, above->field);
    bool too_deep = above->depth == DEEPEST_PATH;
    if (too_deep || owner->below == (parent == ROOT ? MOST_FIELDS : MOST_PATHS)) {
        (too_deep ? above : owner)->kinds |= BIT(KIND_OTHER);
        return ROOT;
    }
    owner->below++;
    uint32_t node = paths_add(&survey->paths, parent, name, size);
    uint32_t field = parent == ROOT ? node : above->field, depth = above->depth + 1;
    *PUSH(&survey->seen, Seen) = (Seen){.shortest = UINT64_MAX, .field = field, .depth = depth};
    return node;
}

static void add_list(Survey *survey, const Tape *tape, uint32_t node, Token *list);
static void add_map(Survey *survey, const Tape *tape, uint32_t node, Token *map);

/* Maps within lists get no columns, so they are not looked into. */
INLINE void add_value(Survey *survey, const Tape *tape, uint32_t node, Token *token, bool in_list) {
    Seen *seen = seen_at(survey, node);
    seen->kinds |= BIT(token->kind) | (uint64_t)token->inexact << INEXACT;
    seen->count += token_items(token);
    if (token->kind == KIND_TEXT || token->kind == KIND_BYTES || token->kind == KIND_LIST) {
        seen->shortest = MIN(seen->shortest, token->length);
        seen->longest = MAX(seen->longest, token->length);
        seen->total += token->length;
        seen->histogram[bit_length(token->length)]++;
    }
    if (token->extent == 1) return;
    if (token->kind == KIND_LIST) add_list(survey, tape, node, token);
    if (token->kind == KIND_MAP && !in_list) add_map(survey, tape, node, token);
}

static void add_list(Survey *survey, const Tape *tape, uint32_t node, Token *list) {
    uint32_t items = seen_at(survey, node)->items;
    if (items == ROOT && (items = add_path(survey, node, NULL, 0)) == ROOT) return;
    seen_at(survey, node)->items = items;
    EACH_ITEM(item, list) add_value(survey, tape, items, item, true);
}

static uint32_t node_of(Survey *survey, const Tape *tape, uint32_t parent, const Token *key) {
    if (key->kind != KIND_TEXT || key->surrogate) { /* A manifest could not store the name. */
        seen_at(survey, parent)->kinds |= BIT(KIND_OTHER);
        return ROOT;
    }
    const uint8_t *name = token_data(tape, key);
    uint32_t node = paths_find(&survey->paths, parent, name, key->length);
    return node == ROOT ? add_path(survey, parent, name, key->length) : node;
}

static void add_map(Survey *survey, const Tape *tape, uint32_t node, Token *map) {
    EACH_PAIR(key, value, map) {
        key->node = node_of(survey, tape, node, key);
        seen_at(survey, key->node)->latest = value;
    }
    EACH_PAIR(key, value, map) {
        if (key->node != ROOT && seen_at(survey, key->node)->latest == value)
            add_value(survey, tape, key->node, value, false);
    }
}

void survey_add(Survey *survey, const Tape *tape) {
    add_value(survey, tape, ROOT, token_at(tape, 0), false);
}
