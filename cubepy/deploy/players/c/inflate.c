/* DEFLATE (RFC 1951) and its CRC-32, so that an app need not link zlib. Code is small, so this favours brevity. */

#include <string.h>

#include "internal.h"

uint32_t cubepy_crc32(uint32_t earlier, const uint8_t *data, size_t size) {
    uint32_t tables[4][256], crc = ~earlier; /* table k: a byte, and then k bytes of zero */
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t value = byte;
        for (int bit = 0; bit < 32; bit++) {
            value = value >> 1 ^ (value & 1 ? 0xEDB88320 : 0);
            tables[bit / 8][byte] = value;
        }
    }
    for (; size >= 4; data += 4, size -= 4) {
        crc ^= word_at(data);
        crc = tables[3][crc & 255] ^ tables[2][crc >> 8 & 255] ^ tables[1][crc >> 16 & 255] ^ tables[0][crc >> 24];
    }
    for (; size; data++, size--) crc = crc >> 8 ^ tables[0][(crc ^ *data) & 255];
    return ~crc;
}

enum { MAX_BITS = 15, LITERALS = 288, DISTANCES = 32, END_OF_BLOCK = 256, NO_SYMBOL = 0xFFFF };

typedef struct {
    Blob input;
    uint64_t bit;
    uint8_t *output;
    size_t at, size;
    bool is_broken; /* from then on, every bit is 0 */
} Stream;

/* A canonical Huffman code: its symbols in the order of their codes, and how many have each length. */
typedef struct {
    uint16_t counts[MAX_BITS + 1], symbols[LITERALS];
} Huffman;

static uint32_t take_bits(Stream *stream, uint32_t count) {
    uint32_t value = 0;
    stream->is_broken |= stream->bit + count > 8 * (uint64_t)stream->input.size;
    for (uint32_t k = 0; k < count && !stream->is_broken; k++, stream->bit++)
        value |= (uint32_t)(stream->input.data[stream->bit / 8] >> stream->bit % 8 & 1) << k;
    return value;
}

static void build(Huffman *code, const uint8_t *lengths, uint32_t count) {
    uint32_t placed = 0;
    memset(code->counts, 0, sizeof code->counts);
    for (uint32_t length = 1; length <= MAX_BITS; length++)
        for (uint32_t symbol = 0; symbol < count; symbol++)
            if (lengths[symbol] == length) {
                code->symbols[placed++] = (uint16_t)symbol;
                code->counts[length]++;
            }
}

static uint32_t take_symbol(Stream *stream, const Huffman *code) {
    uint32_t rank = 0, shorter = 0; /* among the codes of this length, and how many come before them */
    for (uint32_t length = 1; length <= MAX_BITS && !stream->is_broken; length++) {
        rank = 2 * rank + take_bits(stream, 1);
        if (rank < code->counts[length] && !stream->is_broken) return code->symbols[shorter + rank];
        rank -= code->counts[length];
        shorter += code->counts[length];
    }
    return NO_SYMBOL;
}

/* Lengths and distances double their range every `group` symbols, and extra bits pick a value within it. */
static uint32_t take_ranged(Stream *stream, uint32_t symbol, uint32_t group) {
    if (symbol < 2 * group) return symbol;
    uint32_t extra = symbol / group - 1;
    return ((group + symbol % group) << extra) + take_bits(stream, extra);
}

static bool copy_stored_block(Stream *stream) {
    take_bits(stream, (uint32_t)(8 - stream->bit % 8) % 8);
    uint32_t length = take_bits(stream, 16);
    if ((length ^ take_bits(stream, 16)) != 0xFFFF || length > stream->size - stream->at) return false;
    while (length--) stream->output[stream->at++] = (uint8_t)take_bits(stream, 8);
    return true;
}

static bool expand_block(Stream *stream, const uint8_t *lengths, uint32_t literal_count, uint32_t distance_count) {
    Huffman literals, distances;
    build(&literals, lengths, literal_count);
    build(&distances, lengths + literal_count, distance_count);
    for (uint32_t symbol; (symbol = take_symbol(stream, &literals)) != END_OF_BLOCK;) {
        if (symbol > 285 || stream->at == stream->size) return false;
        if (symbol < END_OF_BLOCK) {
            stream->output[stream->at++] = (uint8_t)symbol;
            continue;
        }
        uint32_t length = symbol == 285 ? 258 : 3 + take_ranged(stream, symbol - 257, 4);
        if ((symbol = take_symbol(stream, &distances)) > 29) return false;
        uint32_t distance = 1 + take_ranged(stream, symbol, 2);
        if (distance > stream->at || length > stream->size - stream->at) return false;
        for (; length; length--, stream->at++) stream->output[stream->at] = stream->output[stream->at - distance];
    }
    return true;
}

static bool expand_fixed_block(Stream *stream) {
    uint8_t lengths[LITERALS + DISTANCES];
    for (uint32_t k = 0; k < sizeof lengths; k++)
        lengths[k] = k < 144 ? 8 : k < 256 ? 9 : k < 280 ? 7 : k < 288 ? 8 : 5;
    return expand_block(stream, lengths, LITERALS, DISTANCES);
}

static bool expand_dynamic_block(Stream *stream) {
    static const uint8_t order[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
    uint8_t lengths[LITERALS + DISTANCES] = {0};
    uint32_t literal_count = 257 + take_bits(stream, 5);
    uint32_t total = literal_count + 1 + take_bits(stream, 5);
    uint32_t given = 4 + take_bits(stream, 4);
    for (uint32_t k = 0; k < given; k++) lengths[order[k]] = (uint8_t)take_bits(stream, 3);
    Huffman code;
    build(&code, lengths, sizeof order);
    for (uint32_t at = 0, run; at < total; at += run) {
        uint32_t symbol = take_symbol(stream, &code);
        if (symbol == NO_SYMBOL || (symbol == 16 && at == 0)) return false;
        run = symbol < 16 ? 1 : symbol < 18 ? 3 + take_bits(stream, symbol - 14) : 11 + take_bits(stream, 7);
        if (run > total - at) return false;
        memset(lengths + at, symbol < 16 ? (int)symbol : symbol == 16 ? lengths[at - 1] : 0, run);
    }
    return expand_block(stream, lengths, literal_count, total - literal_count);
}

bool cubepy_inflate(Blob input, uint8_t *output, size_t size) {
    static bool (*const blocks[])(Stream *) = {copy_stored_block, expand_fixed_block, expand_dynamic_block};
    Stream stream = {input, 0, output, 0, size, false};
    for (bool is_last = false; !is_last;) {
        is_last = take_bits(&stream, 1);
        uint32_t kind = take_bits(&stream, 2);
        if (kind == 3 || !blocks[kind](&stream) || stream.is_broken) return false;
    }
    return stream.at == size;
}
