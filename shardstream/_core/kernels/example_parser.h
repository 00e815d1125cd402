/* Parses the protobuf messages tf.train.Example and SequenceExample onto a tape. */
#pragma once

#include "dialect.h"

/* Writes a map by feature name. A feature is a list, or null if it has no kind, and a feature list
 * is a list of lists. Repeated fields merge as protobuf merges them. */
Fault example_parse(Tape *tape, const uint8_t *start, const uint8_t *stop);
