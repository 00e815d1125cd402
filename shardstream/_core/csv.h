/* Rows of delimited text. Rows end at CR or LF, and a quote opens a cell only at its start. */
#pragma once

#include "records.h"

typedef struct {
    const uint8_t *start, *stop;
    bool escaped; /* It has doubled quotes. */
} Cell;

typedef struct {
    uint8_t delimiter;
    bool quoted, spaced;
    size_t columns; /* A row has at least so many cells, */
    size_t width;   /* and then empty ones up to so many. */
    Cell *nulls;
    size_t null_count;
    Buffer cells; /* Those of the latest row. */
} Csv;

typedef enum {
    CELL_NULL,
    CELL_INT,
    CELL_WIDE,    /* An int64 that a double cannot hold. */
    CELL_FLOAT,   /* With no decimal mark, as in 1e5. */
    CELL_POINT,   /* 1.5 */
    CELL_GROUPED, /* 1.500, which may be a whole number. */
    CELL_COMMA,   /* 1,5 */
    CELL_SPECIAL, /* NaN and the infinities. */
    CELL_TEXT,
    CELL_KINDS
} CellKind;

typedef enum {
    WRONG_WIDTH,
    NEVER_CLOSED,
    CLOSED_EARLY,
    ROW_NOT_UTF8,
    ROW_TOO_LARGE,
    SOUND
} RowFault;

/* How many cells of a column are of one kind, and where the first is. */
typedef struct {
    int64_t count, record, start, stop;
} Tally;

typedef struct {
    int64_t offset, fault, cells;
} BadRow;

typedef struct {
    const uint8_t *data, *end;
    bool final;
    size_t max_record_bytes;
    Buffer starts, bad;
    Buffer tallies; /* For each column, one for each kind. */
} CsvScan;

/* Counts the whole rows, and returns where the rest begins. */
const uint8_t *csv_scan(Csv *csv, CsvScan *scan);

typedef enum { AS_TEXT, AS_INT, AS_FLOAT } CellType;

typedef struct {
    size_t index; /* Less than `Csv.columns`. */
    CellType type;
    Buffer words; /* Numbers; or 0, and then where each text ends. */
    Buffer text;
    Buffer nulls; /* A byte for each row. */
} CsvColumn;

/* Returns false at a row that is bad or does not fit the columns. */
bool csv_decode(Csv *csv, const Record *rows, size_t count, CsvColumn *columns, size_t wanted);
