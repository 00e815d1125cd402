/* Appends parsed records (tapes) to the columns of a block. The columns stay well formed
 * whatever a tape holds. */
#pragma once

#include "tape.h"

enum { ANY_LENGTH = -1 };

/* The length to which a list of numbers, or an array's bytes, is padded or cut as it is added.
 * The column's offsets still count the original lengths. */
typedef struct {
    size_t length; /* 0 leaves the lists as they are. */
    uint64_t fill; /* The padding's bytes, repeated. */
    bool pad_left, cut_left;
} PadTarget;

/* The column of one path. A list's one child, and a map's first, is the next column. */
typedef struct {
    Kind kind; /* OTHER keeps each value's bytes as they stand in the record. */
    bool nullable;
    int64_t length; /* Of every list, or ANY_LENGTH. */
    PadTarget pad_target;
    size_t extent; /* How many columns it spans, counting itself. */
    Buffer values;
    Buffer offsets; /* Where each string, or list of ANY_LENGTH, ends; after a leading 0. */
    Buffer states;  /* PRESENT, NULL_STATE or ABSENT for each value, if nullable. */
    int64_t items;  /* How many items its lists have had so far. */
    Token *latest;  /* This record's value, while its map is being read. */
} Column;

typedef struct {
    Paths paths;
    Column *all; /* One for each path. */
    size_t count;
    Buffer needs;                 /* Becomes `Tape.needs`. */
    const char *null, *separator; /* In OTHER columns: a missing value, and what follows any. */
} Columns;

/* Prepares the columns. Call it once, before `columns_add`. */
void columns_begin(Columns *columns);

/* Appends the record on the tape. Returns false if it does not fit the columns. */
bool columns_add(Columns *columns, const Tape *tape);

/* Reserves memory for `total` records, judging by the `done` that have been added. */
void columns_reserve(Columns *columns, size_t done, size_t total);
