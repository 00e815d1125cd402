/* A protobuf reader for Example and SequenceExample alone. It rejects other messages, which the
 * wire format does not label, by the wire types of their fields. */
#include "example_parser.h"

#include "integer_lists.h"
#include "utf8_check.h"

#define SEE_RAW ". Use raw=True to get the records' bytes"

static const char NOT_EXAMPLE[] = "it is not an Example or a SequenceExample" SEE_RAW;

enum { VARINT = 0, FIXED64 = 1, SIZED = 2, FIXED32 = 5 };
enum { CONTEXT = 1, FEATURE_LISTS = 2 };                 /* The fields of a SequenceExample, */
enum { KEY = 1, VALUE = 2 };                             /* of a map's entry, */
enum { BYTES_LIST = 1, FLOAT_LIST = 2, INT64_LIST = 3 }; /* of a Feature, */
enum { ONLY = 1 };                                       /* and of every other message. */

typedef struct {
    const uint8_t *at, *end;
} Bytes;

typedef struct {
    uint32_t number, wire;
    Bytes value;
} Field;

/* The first fault ends every loop over fields, so it need be looked for only at the end. */
typedef struct {
    Tape *tape;
    Fault fault;
    bool skipped; /* Whether there was an unknown field. */
} Parser;

/* Bits past the 64th are dropped, as protobuf drops them. */
INLINE bool read_varint(Bytes *bytes, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 70 && bytes->at < bytes->end; shift += 7) {
        uint8_t byte = *bytes->at++;
        *value |= (uint64_t)(byte & 127) << shift;
        if (byte < 128) return true;
    }
    return false;
}

/* As `read_varint`, with no branch on a length of up to eight bytes. */
INLINE bool read_number(Bytes *bytes, uint64_t *value) {
    if (bytes->end - bytes->at < 10) return read_varint(bytes, value);
    const uint8_t *at = bytes->at;
    uint64_t word = load64(at), lasts = ~word & 0x8080808080808080u;
    word &= lasts ^ (lasts - 1);
    word = (word & 0x007F007F007F007Fu) | (word & 0x7F007F007F007F00u) >> 1;
    word = (word & 0x00003FFF00003FFFu) | (word & 0x3FFF00003FFF0000u) >> 2;
    *value = (uint32_t)word | word >> 32 << 28;
    if (lasts) {
        bytes->at += __builtin_ctzll(lasts) / 8 + 1;
        return true;
    }
    *value |= (uint64_t)(at[8] & 127) << 56 | (at[8] < 128 ? 0 : (uint64_t)at[9] << 63);
    bytes->at += at[8] < 128 ? 9 : 10;
    return bytes->at[-1] < 128;
}

/* Reads one protobuf field's tag and the bounds of its value. Returns false if it is malformed. */
INLINE bool read_field(Bytes *message, Field *field) {
    uint64_t tag, size;
    if (!read_varint(message, &tag) || tag < 8 || tag > UINT32_MAX) return false;
    *field = (Field){tag >> 3, tag & 7, *message};
    if (LIKELY(field->wire == SIZED)) {
        if (!read_varint(message, &size)) return false;
        field->value.at = message->at;
    } else if (field->wire == VARINT) {
        if (!read_varint(message, &size)) return false;
        size = 0;
    } else if (field->wire == FIXED32 || field->wire == FIXED64) {
        size = field->wire == FIXED32 ? 4 : 8;
    } else {
        return false;
    }
    if (size > (size_t)(message->end - message->at)) return false;
    field->value.end = message->at += size;
    return true;
}

/* Moves to the next field numbered up to `known`. Unknown fields are skipped, but a known one that
 * is neither SIZED nor of wire type `also` shows that this is another message. */
INLINE bool next_field(Parser *parser, Bytes *message, uint32_t known, uint32_t also,
                       Field *field) {
    while (!parser->fault && message->at < message->end) {
        if (!read_field(message, field))
            parser->fault = NOT_EXAMPLE;
        else if (field->number > known)
            parser->skipped = true;
        else if (field->wire != SIZED && field->wire != also)
            parser->fault = NOT_EXAMPLE;
        else
            return true;
    }
    return false;
}

#define EACH_FIELD(field, message, known, also) \
    for (struct {                               \
             Bytes rest;                        \
             Field now;                         \
         } field = {.rest = (message)};         \
         next_field(parser, &field.rest, known, also, &field.now);)

/* Reads a packed list of varints into one token. */
static void read_integers(Parser *parser, Bytes bytes) {
    Tape *tape = parser->tape;
    Token *token = tape_add(tape, KIND_INT64);
    for (uint64_t value = 0; bytes.at < bytes.end;) {
        if (cpu.avx2 && value >> 56 == 0 && bytes.end - bytes.at > 8) {
            bytes.at = take_varints(tape, token, bytes.at, bytes.end);
            if (bytes.at == bytes.end) break;
        }
        if (!read_number(&bytes, &value)) {
            parser->fault = NOT_EXAMPLE;
            break;
        }
        buffer_append(&tape->values, &value, sizeof value);
    }
    token->length = (tape->values.size - token->data) / sizeof(int64_t);
}

/* A Feature that is being read. Another kind of list replaces its values, and the same kind adds.
 */
typedef struct {
    size_t index;
    uint32_t kind;
} Feature;

/* Reads a BytesList, FloatList or Int64List, packed or not. */
INLINE void read_values(Parser *parser, uint32_t kind, Bytes list) {
    Tape *tape = parser->tape;
    uint32_t unpacked = kind == INT64_LIST ? VARINT : kind == FLOAT_LIST ? FIXED32 : SIZED;
    EACH_FIELD(field, list, ONLY, unpacked) {
        Bytes bytes = field.now.value;
        size_t size = bytes.end - bytes.at;
        if (kind == INT64_LIST)
            read_integers(parser, bytes);
        else if (kind == BYTES_LIST)
            tape_refer(tape, KIND_BYTES, bytes.at, size);
        else if (size % sizeof(float) == 0)
            tape_refer(tape, KIND_FLOAT32, bytes.at, size / sizeof(float));
        else
            parser->fault = NOT_EXAMPLE;
    }
}

static void read_feature(Parser *parser, Feature *feature, Bytes message) {
    EACH_FIELD(field, message, INT64_LIST, SIZED) {
        if (field.now.number != feature->kind)
            parser->tape->tokens.size = (feature->index + 1) * sizeof(Token);
        feature->kind = field.now.number;
        read_values(parser, feature->kind, field.now.value);
    }
}

/* An empty list still has a kind, which an empty token tells to the survey. */
INLINE Token *close_feature(Tape *tape, Feature feature) {
    static const Kind kinds[] = {[BYTES_LIST] = KIND_BYTES, KIND_FLOAT32, KIND_INT64};
    if (feature.kind && token_count(tape) == feature.index + 1)
        tape_add(tape, kinds[feature.kind])->empty = true;
    Token *list = tape_close(tape, feature.index);
    list->collapsible = true;
    return list;
}

static void read_context_value(Parser *parser, Bytes entry) {
    Feature feature = {tape_open(parser->tape, KIND_LIST), 0};
    EACH_FIELD(field, entry, VALUE, SIZED) {
        if (field.now.number == VALUE) read_feature(parser, &feature, field.now.value);
    }
    Token *list = close_feature(parser->tape, feature);
    if (!feature.kind) list->kind = KIND_NULL;
}

/* Reads a FeatureList as a list of lists, one for each step. A step that has no kind is empty. */
static void read_steps(Parser *parser, Bytes entry) {
    size_t index = tape_open(parser->tape, KIND_LIST);
    uint32_t kind = 0;
    EACH_FIELD(field, entry, VALUE, SIZED) {
        if (field.now.number != VALUE) continue;
        EACH_FIELD(step, field.now.value, ONLY, SIZED) {
            Feature feature = {tape_open(parser->tape, KIND_LIST), 0};
            read_feature(parser, &feature, step.now.value);
            close_feature(parser->tape, feature);
            if (kind && feature.kind && feature.kind != kind && !parser->fault)
                parser->fault = "the steps of a feature list are of different kinds" SEE_RAW;
            kind = MAX(kind, feature.kind);
        }
    }
    tape_close(parser->tape, index);
}

static bool has_controls(Bytes text) {
    while (text.at < text.end && *text.at >= ' ') text.at++;
    return text.at < text.end;
}

/* Reads a map entry's key. A binary key with no value is rejected, since a field of some other
 * message can look like that. */
static Bytes read_key(Parser *parser, Bytes entry) {
    Bytes key = {entry.at, entry.at};
    bool has_value = false;
    EACH_FIELD(field, entry, VALUE, SIZED) {
        has_value |= field.now.number == VALUE;
        if (field.now.number != KEY) continue;
        key = field.now.value;
        if (!is_utf8(key.at, key.end - key.at)) parser->fault = NOT_EXAMPLE;
    }
    if (!has_value && has_controls(key)) parser->fault = NOT_EXAMPLE;
    return key;
}

/* Reads the entries of the CONTEXT or of the FEATURE_LISTS. Returns whether the other is there. */
static bool read_part(Parser *parser, Bytes message, uint32_t part) {
    Tape *tape = parser->tape;
    bool has_other = false;
    EACH_FIELD(field, message, FEATURE_LISTS, SIZED) {
        has_other |= field.now.number != part;
        if (field.now.number != part) continue;
        EACH_FIELD(entry, field.now.value, ONLY, SIZED) {
            Bytes key = read_key(parser, entry.now.value);
            tape_field(tape, tape_refer(tape, KIND_TEXT, key.at, key.end - key.at));
            (part == CONTEXT ? read_context_value : read_steps)(parser, entry.now.value);
        }
    }
    return has_other;
}

/* Whether a name occurs both before and after the token at `middle`. */
static bool shares_name(Tape *tape, size_t middle) {
    Paths *names = &tape->scratch;
    paths_clear(names);
    paths_add(names, ROOT, NULL, 0);
    EACH_PAIR(key, value, token_at(tape, 0)) {
        bool known = paths_find(names, ROOT, token_data(tape, key), key->length) != ROOT;
        if (key >= token_at(tape, middle) && known) return true;
        if (key < token_at(tape, middle) && !known)
            paths_add(names, ROOT, token_data(tape, key), key->length);
    }
    return false;
}

/* Writes the context's features and then the feature lists into one map. A message with only
 * unknown fields is not an Example. */
Fault example_parse(Tape *tape, const uint8_t *start, const uint8_t *stop) {
    Parser parser = {.tape = tape};
    Bytes message = {start, stop};
    tape_begin(tape, start);
    size_t map = tape_open(tape, KIND_MAP);
    bool has_lists = read_part(&parser, message, CONTEXT);
    size_t middle = token_count(tape);
    if (has_lists) read_part(&parser, message, FEATURE_LISTS);
    tape_close(tape, map);
    if (parser.fault) return parser.fault;
    if (parser.skipped && token_count(tape) == 1) return NOT_EXAMPLE;
    if (has_lists && shares_name(tape, middle))
        return "a feature and a feature list have the same name" SEE_RAW;
    return NULL;
}
