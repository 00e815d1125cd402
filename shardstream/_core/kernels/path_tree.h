/* A tree of field names, with a hash table to find a node's child by name. Nodes are numbered in
 * the order in which they were added, from the root, which is 0. */
#pragma once

#include "buffer.h"

enum { ROOT = 0 };

typedef struct {
    uint32_t parent, hash;
    size_t name, size; /* The name's offset and size in `Paths.names`. */
    bool named;        /* The root and the items of a list are not. */
} Path;

typedef struct {
    Buffer nodes, names;
    Buffer slots; /* A hash table of the named nodes' numbers. ROOT marks a free slot. */
} Paths;

/* Adds a child and returns its number. `name` is NULL for the root and for a list's items. */
uint32_t paths_add(Paths *paths, uint32_t parent, const uint8_t *name, size_t size);

/* Returns ROOT if `parent` has no such child. */
uint32_t paths_find(const Paths *paths, uint32_t parent, const uint8_t *name, size_t size);

void paths_clear(Paths *paths);
void paths_free(Paths *paths);
