/* What many records held, path by path. */
#pragma once

#include "tape.h"

/* Maps are often tables of data, with no end of keys. A record with more fields than this, or a
 * field with more paths below it, is OTHER, and so is a value that lies deeper. */
enum { MOST_FIELDS = 4096, MOST_PATHS = 256, DEEPEST_PATH = 16 };

/* Beside the kinds, in `Seen.kinds`: an integer that a double cannot hold. */
enum { INEXACT = KIND_COUNT };

typedef struct {
    uint64_t kinds; /* A bit for each. */
    uint64_t count;
    uint64_t shortest, longest, total, histogram[65]; /* Of strings and lists. */
    uint32_t items; /* The node of a list's items, or ROOT if there is none yet. */
    uint32_t field; /* The root's child that this is or lies under. */
    uint32_t below, depth;
    const Token *latest; /* Of a repeated key's values, the one that counts. */
} Seen;

typedef struct {
    Paths paths;
    Buffer seen; /* One for each path. */
} Survey;

/* Must come first. */
void survey_clear(Survey *survey);
void survey_add(Survey *survey, const Tape *tape);
