/* The tree of field names. Its hash table uses linear probing, and is at most a quarter full. */
#include "path_tree.h"

INLINE uint32_t hash_of(uint32_t parent, const uint8_t *name, size_t size) {
    const uint64_t odd = 0x9E3779B97F4A7C15u;
    uint64_t hash = (size << 32 | parent) * odd, last = 0;
    for (size_t i = 0; i + 8 < size; i += 8) hash = (hash ^ hash >> 32 ^ load64(name + i)) * odd;
    if (size >= 8)
        last = load64(name + size - 8);
    else if (size >= 4)
        last = (uint64_t)load32(name) << 32 | load32(name + size - 4);
    else if (size)
        last = name[0] << 16 | name[size / 2] << 8 | name[size - 1];
    return __builtin_bswap64((hash ^ hash >> 32 ^ last) * odd);
}

uint32_t paths_find(const Paths *paths, uint32_t parent, const uint8_t *name, size_t size) {
    if (!paths->slots.size) return ROOT;
    uint32_t hash = hash_of(parent, name, size), mask = COUNT(&paths->slots, uint32_t) - 1;
    for (uint32_t slot = hash;; slot++) {
        uint32_t node = ITEMS(&paths->slots, uint32_t)[slot & mask];
        const Path *path = ITEMS(&paths->nodes, Path) + node;
        if (node == ROOT || (path->hash == hash && path->parent == parent && path->size == size &&
                             !memcmp(paths->names.data + path->name, name, size)))
            return node;
    }
}

static void insert_slot(Paths *paths, uint32_t node) {
    const Path *path = ITEMS(&paths->nodes, Path) + node;
    if (!path->named) return;
    uint32_t *slots = ITEMS(&paths->slots, uint32_t), mask = COUNT(&paths->slots, uint32_t) - 1;
    uint32_t slot = path->hash;
    while (slots[slot & mask] != ROOT) slot++;
    slots[slot & mask] = node;
}

uint32_t paths_add(Paths *paths, uint32_t parent, const uint8_t *name, size_t size) {
    uint32_t node = COUNT(&paths->nodes, Path);
    if (4 * node >= COUNT(&paths->slots, uint32_t)) {
        size_t bytes = MAX(2 * paths->slots.size, 256);
        paths->slots.size = 0;
        memset(buffer_extend(&paths->slots, bytes), 0, bytes);
        for (uint32_t earlier = 0; earlier < node; earlier++) insert_slot(paths, earlier);
    }
    *PUSH(&paths->nodes, Path) =
        (Path){parent, hash_of(parent, name, size), paths->names.size, size, name != NULL};
    if (name) buffer_append(&paths->names, name, size);
    insert_slot(paths, node);
    return node;
}

void paths_clear(Paths *paths) { paths->nodes.size = paths->names.size = paths->slots.size = 0; }

void paths_free(Paths *paths) {
    free(paths->nodes.data);
    free(paths->names.data);
    free(paths->slots.data);
}
