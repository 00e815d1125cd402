/* Tapes, gathered into the columns of a block. Whatever a tape holds, they stay well formed. */
#pragma once

#include "tape.h"

enum { ANY_LENGTH = -1 };

/* How a list of numbers, or the bytes of an array, are brought to one length as they are added.
 * The offsets still count them all. */
typedef struct {
    size_t length; /* 0 leaves the lists as they are. */
    uint64_t fill; /* The padding's bytes, repeated. */
    bool pad_left, cut_left;
} Room;

/* The column of one path. A list's one child, and a map's first, is the next column. */
typedef struct {
    Kind kind; /* OTHER keeps each value's bytes as the record spells them. */
    bool nullable;
    int64_t length; /* Of every list, or ANY_LENGTH. */
    Room room;
    size_t extent; /* Its columns, counting itself. */
    Buffer values;
    Buffer offsets; /* Where each string, or list of ANY_LENGTH, ends; after a leading 0. */
    Buffer states;  /* If nullable. */
    int64_t items;  /* In the lists so far. */
    Token *latest;  /* This record's value, while its map is being read. */
} Column;

typedef struct {
    Paths paths;
    Column *all; /* One for each path. */
    size_t count;
    Buffer needs;                 /* For the tape. */
    const char *null, *separator; /* In OTHER columns: a missing value, and what follows any. */
} Columns;

/* Must come first. */
void columns_begin(Columns *columns);

/* Returns false if the record does not fit. */
bool columns_add(Columns *columns, const Tape *tape);

/* Makes room for `total` records like the `done` that were added. */
void columns_expect(Columns *columns, size_t done, size_t total);
