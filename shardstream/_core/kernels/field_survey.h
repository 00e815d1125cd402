/* The survey: statistics of every field path in the records scanned. Indexing derives the spec
 * from them. */
#pragma once

#include "tape.h"

/* Maps are often tables of data, with no end of keys. A record with more fields than this, or a
 * field with more paths below it, is OTHER, and so is a value that lies deeper. */
enum { MOST_FIELDS = 4096, MOST_PATHS = 256, DEEPEST_PATH = 16 };

/* Beside the kinds, in `PathStats.kinds`: an integer that a double cannot hold. */
enum { INEXACT = KIND_COUNT };

/* What the values at one path were like. */
typedef struct {
    uint64_t kinds; /* A bit for each Kind that occurred. */
    uint64_t count;
    uint64_t shortest, longest, total, histogram[65]; /* Of strings and lists. */
    uint32_t items; /* The node of a list's items, or ROOT if there is none yet. */
    uint32_t field; /* The root's child that this is or lies under. */
    uint32_t below, depth;
    const Token *latest; /* Of a repeated key's values, the one that counts. */
} PathStats;

typedef struct {
    Paths paths;
    Buffer stats; /* One for each path. */
} Survey;

/* Empties the survey. Call it before the first `survey_add`. */
void survey_clear(Survey *survey);
void survey_add(Survey *survey, const Tape *tape);

INLINE void add_length(PathStats *stats, size_t length) {
    stats->shortest = MIN(stats->shortest, length);
    stats->longest = MAX(stats->longest, length);
    stats->total += length;
    stats->histogram[bit_length(length)]++;
}

/* As `survey_add`, for a record that is only a text of `size` bytes. */
INLINE void survey_add_text(Survey *survey, size_t size) {
    PathStats *stats = ITEMS(&survey->stats, PathStats) + ROOT;
    stats->kinds |= 1 << KIND_TEXT;
    stats->count++;
    add_length(stats, size);
}
