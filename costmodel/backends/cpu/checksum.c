// A checksum of each chunk of memory: UMAC's NH hash, and beside it a plain sum, which no change of one word escapes.
#include <stdint.h>
#include <string.h>

typedef uint32_t Word __attribute__((may_alias, aligned(1)));

struct Problem {
  int64_t chunks;
  int64_t threads;
};

struct Chunk {
  const char* start;
  int64_t bytes;  // at most as many as the keys have
};

struct Checksum {
  uint64_t products;
  uint64_t sum;
};

// Multiplies each word of the first half with its partner in the second.
static struct Checksum of_pairs(const Word* words, int64_t pairs, const uint32_t* keys) {
  uint64_t products = 0;
  uint32_t sum = 0;
#pragma omp simd reduction(+ : products, sum)
  for (int64_t i = 0; i < pairs; i++) {
    uint32_t first = words[i] + keys[i];
    uint32_t second = words[pairs + i] + keys[pairs + i];
    products += (uint64_t)first * second;
    sum += first + second;
  }
  return (struct Checksum){products, sum};
}

void kernel(void** arguments) {
  const struct Chunk* chunks = arguments[0];
  const uint32_t* keys = arguments[1];
  struct Checksum* checksums = arguments[2];
  const struct Problem p = *(const struct Problem*)arguments[3];
#pragma omp parallel for num_threads(p.threads) schedule(static) if (p.threads > 1)
  for (int64_t i = 0; i < p.chunks; i++) {
    const int64_t pairs = chunks[i].bytes / sizeof(uint64_t);
    uint64_t tail = 0;
    memcpy(&tail, chunks[i].start + pairs * sizeof(uint64_t), chunks[i].bytes % sizeof(uint64_t));
    checksums[i] = of_pairs((const Word*)chunks[i].start, pairs, keys);
    checksums[i].products += tail;
  }
}
