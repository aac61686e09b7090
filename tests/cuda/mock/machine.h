// Runs one translated PTX kernel, a thread at a time from barrier to barrier.
// The includer defines REGISTERS, SHARED_BYTES and LOCAL_BYTES, and then `resume`.
#include <fenv.h>
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64;
typedef unsigned __int128 u128; typedef __int128 s128;
typedef _Float16 f16; typedef float f32; typedef double f64;

#define BITS(F, U) \
  static inline F as_##F(u64 x) { U u = x; F f; memcpy(&f, &u, sizeof f); return f; } \
  static inline u64 bits_##F(F f) { U u; memcpy(&u, &f, sizeof f); return u; }
BITS(f16, u16) BITS(f32, u32) BITS(f64, u64)

enum { BARRIER, SHUFFLE, DONE };
enum { BAD_ADDRESS = 1, MISALIGNED, DIVERGED };
// The top bits of a generic address name its space. No host pointer has any of them set.
#define GLOBAL (1ull << 60)
#define SHARED (2ull << 60)
#define LOCAL (3ull << 60)
#define TABLE (4ull << 60)
#define OFFSET(address) ((address) & (GLOBAL - 1))

typedef struct {
  u64 r[REGISTERS];
  int point, state;
  u32 tid, sent, distance, received;
  u64 loaded;
  _Alignas(16) u8 local[LOCAL_BYTES + 1];
} Thread;

static _Alignas(16) u8 shared[SHARED_BYTES + 1];
static const u64 *parameters, *spans;  // each span is a start and an end
static u64 span_count, recent;
static u32 ctaid;
static jmp_buf fault;
// Bytes of global memory in the last launch: loaded, stored, and the most that one thread loaded.
enum { LOADED, STORED, BUSIEST };
u64 traffic[3];

static inline void *inside(u8 *base, u64 room, u64 offset, u64 size) {
  if (offset >= room || offset + size > room) longjmp(fault, BAD_ADDRESS);
  if (offset % size) longjmp(fault, MISALIGNED);
  return base + offset;
}

static void *at(Thread *t, u64 address, u64 size, int way) {
  u64 space = address - OFFSET(address);
  if (space == SHARED) return inside(shared, SHARED_BYTES, OFFSET(address), size);
  if (space == LOCAL) return inside(t->local, LOCAL_BYTES, OFFSET(address), size);
  if (space == TABLE) return (void *)OFFSET(address);
  if (!span_count) longjmp(fault, BAD_ADDRESS);
  traffic[way] += size;
  if (way == LOADED && (t->loaded += size) > traffic[BUSIEST]) traffic[BUSIEST] = t->loaded;
  if (address < spans[2 * recent] || address >= spans[2 * recent + 1]) {
    u64 low = 0, high = span_count;
    while (high - low > 1) *(spans[2 * ((low + high) / 2)] <= address ? &low : &high) = (low + high) / 2;
    recent = low;
  }
  u64 start = spans[2 * recent];
  return inside((u8 *)OFFSET(start), spans[2 * recent + 1] - start, address - start, size);
}

static inline u32 permute(u32 a, u32 b, u32 picks) {
  u64 both = (u64)b << 32 | a;
  u32 result = 0;
  for (int i = 0; i < 4; i++) {
    u32 pick = picks >> 4 * i, byte = both >> 8 * (pick & 7) & 0xFF;
    result |= (pick & 8 ? (byte & 0x80 ? 0xFF : 0) : byte) << 8 * i;
  }
  return result;
}

static inline f32 fma_toward_zero_f32(volatile f32 a, f32 b, f32 c) {
  fesetround(FE_TOWARDZERO);
  volatile f32 result = fmaf(a, b, c);
  fesetround(FE_TONEAREST);
  return result;
}

static int resume(Thread *restrict t);

static void expect_together(Thread *threads, int count) {
  for (int i = 1; i < count; i++)
    if (threads[i].state != threads->state || threads[i].point != threads->point)
      longjmp(fault, DIVERGED);
}

// Odd blocks run their threads backwards, so that a missing barrier shows either way.
static void run_warp(Thread *warp) {
  do {
    for (int i = 0; i < 32; i++) {
      Thread *t = &warp[ctaid % 2 ? 31 - i : i];
      t->state = resume(t);
    }
    expect_together(warp, 32);
    for (int i = 0; i < 32; i++) warp[i].received = warp[(i ^ warp[i].distance) & 31].sent;
  } while (warp->state == SHUFFLE);
}

int launch(u32 blocks, u32 count, const u64 *words, const u64 *memory, u64 memory_count) {
  Thread *threads = malloc(count * sizeof(Thread));
  memset(threads, 0xFF, count * sizeof(Thread));
  parameters = words, spans = memory, span_count = memory_count, recent = 0;
  memset(traffic, 0, sizeof traffic);
  int failure = setjmp(fault);
  for (ctaid = 0; !failure && ctaid < blocks; ctaid++) {
    memset(shared, 0xFF, sizeof shared);
    for (u32 i = 0; i < count; i++) threads[i].point = threads[i].loaded = 0, threads[i].tid = i;
    do {
      for (u32 i = 0; i < count; i += 32) run_warp(threads + (ctaid % 2 ? count - 32 - i : i));
      expect_together(threads, count);
    } while (threads->state != DONE);
  }
  free(threads);
  return failure;
}
