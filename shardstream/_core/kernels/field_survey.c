/* Walks a tape and adds each value to the statistics of its path. */
#include "field_survey.h"

#define BIT(kind) ((uint64_t)1 << (kind))

/* A path's statistics. The pointer is valid until the next path is added. */
INLINE PathStats *stats_at(const Survey *survey, uint32_t node) {
    return ITEMS(&survey->stats, PathStats) + node;
}

void survey_clear(Survey *survey) {
    paths_clear(&survey->paths);
    paths_add(&survey->paths, ROOT, NULL, 0);
    survey->stats.size = 0;
    *PUSH(&survey->stats, PathStats) = (PathStats){.shortest = UINT64_MAX};
}

/* Adds a child path. Past a limit, it marks the field as OTHER instead and returns ROOT. */
static uint32_t add_path(Survey *survey, uint32_t parent, const uint8_t *name, size_t size) {
    PathStats *above = stats_at(survey, parent), *owner = stats_at(survey, above->field);
    bool too_deep = above->depth == DEEPEST_PATH;
    if (too_deep || owner->below == (parent == ROOT ? MOST_FIELDS : MOST_PATHS)) {
        (too_deep ? above : owner)->kinds |= BIT(KIND_OTHER);
        return ROOT;
    }
    owner->below++;
    uint32_t node = paths_add(&survey->paths, parent, name, size);
    uint32_t field = parent == ROOT ? node : above->field, depth = above->depth + 1;
    *PUSH(&survey->stats, PathStats) =
        (PathStats){.shortest = UINT64_MAX, .field = field, .depth = depth};
    return node;
}

static void add_list(Survey *survey, const Tape *tape, uint32_t node, Token *list);
static void add_map(Survey *survey, const Tape *tape, uint32_t node, Token *map);

/* Counts one value and what it contains. Maps within lists get no columns, so their contents are
 * not counted. */
INLINE void add_value(Survey *survey, const Tape *tape, uint32_t node, Token *token, bool in_list) {
    PathStats *stats = stats_at(survey, node);
    stats->kinds |= BIT(token->kind) | (uint64_t)token->inexact << INEXACT;
    stats->count += token_items(token);
    if (token->kind == KIND_TEXT || token->kind == KIND_BYTES || token->kind == KIND_LIST)
        add_length(stats, token->length);
    if (token->extent == 1) return;
    if (token->kind == KIND_LIST) add_list(survey, tape, node, token);
    if (token->kind == KIND_MAP && !in_list) add_map(survey, tape, node, token);
}

static void add_list(Survey *survey, const Tape *tape, uint32_t node, Token *list) {
    uint32_t items = stats_at(survey, node)->items;
    if (items == ROOT && (items = add_path(survey, node, NULL, 0)) == ROOT) return;
    stats_at(survey, node)->items = items;
    EACH_ITEM(item, list) add_value(survey, tape, items, item, true);
}

static uint32_t node_of(Survey *survey, const Tape *tape, uint32_t parent, const Token *key) {
    if (key->kind != KIND_TEXT || key->surrogate) { /* A manifest could not store the name. */
        stats_at(survey, parent)->kinds |= BIT(KIND_OTHER);
        return ROOT;
    }
    const uint8_t *name = token_data(tape, key);
    uint32_t node = paths_find(&survey->paths, parent, name, key->length);
    return node == ROOT ? add_path(survey, parent, name, key->length) : node;
}

static void add_map(Survey *survey, const Tape *tape, uint32_t node, Token *map) {
    EACH_PAIR(key, value, map) {
        key->node = node_of(survey, tape, node, key);
        stats_at(survey, key->node)->latest = value;
    }
    EACH_PAIR(key, value, map) {
        if (key->node != ROOT && stats_at(survey, key->node)->latest == value)
            add_value(survey, tape, key->node, value, false);
    }
}

void survey_add(Survey *survey, const Tape *tape) {
    add_value(survey, tape, ROOT, token_at(tape, 0), false);
}
