/* Scans and decodes CSV and other delimited text. Rows end at CR or LF, and a quote opens a cell
 * only at its start. */
#pragma once

#include "dialect.h"

typedef struct {
    const uint8_t *start, *stop;
    bool escaped; /* It has doubled quotes or escapes. */
    bool quoted;
} Cell;

/* A file's CSV settings. With `spaced`, spaces before a cell are skipped. */
typedef struct {
    uint8_t delimiter;
    uint8_t escape; /* Or 0. In a quoted cell, it makes text of a quote or of itself. */
    bool quoted, spaced;
    bool escape_unquoted; /* It does so in other cells too, and of a delimiter or a line end. */
    bool lenient;         /* A row's quotes are text if heeding them would spoil or join rows. */
    size_t columns; /* A row has at least so many cells, */
    size_t width;   /* and then empty ones up to so many. */
    Cell *nulls;
    size_t null_count;
    Buffer cells; /* The cells of the latest row. */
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
    CELL_BOOL,    /* True or false, in any case. */
    CELL_TEXT,
    CELL_KINDS
} CellKind;

typedef enum {
    WRONG_WIDTH,
    NEVER_CLOSED,
    CLOSED_EARLY,
    ROW_NOT_UTF8,
    ROW_TOO_LARGE,
    ROW_OK
} RowFault;

/* What a good row can show of how its file was written. Where no escape is set, these speak of a
 * backslash. */
typedef enum {
    LITERAL_QUOTE,  /* Its quotes were taken for text: see `Csv.lenient`. */
    JOINED_ROWS,    /* It has tabs as delimiters, and several lines that could each be a row. */
    ESCAPED_QUOTE,  /* A quote seems to be escaped, and was not read so. */
    DOUBLED_ESCAPE, /* An unquoted cell has escapes, but only in pairs. */
    LONE_ESCAPE,    /* An unquoted cell has an escape that its writer left as it was. */
    CLUES
} Clue;

/* How many cells of a column are of one kind, or show a clue, and where the first is. */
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
    Buffer tallies; /* One for each clue. Then for each column, one for each kind. */
} CsvScan;

/* Adds every complete row to the scan, and returns where the unread rest begins. */
const uint8_t *csv_scan(Csv *csv, CsvScan *scan);

typedef enum { AS_TEXT, AS_INT, AS_FLOAT, AS_BOOL } CellType;

typedef struct {
    size_t index; /* Less than `Csv.columns`. */
    CellType type;
    Buffer words; /* Numbers; a byte for each bool; or 0, and then where each text ends. */
    Buffer text;
    Buffer nulls; /* A byte for each row. */
} CsvColumn;

/* Returns false at a row that is bad or does not fit the columns. */
bool csv_decode(Csv *csv, const Record *rows, size_t count, CsvColumn *columns, size_t wanted);
