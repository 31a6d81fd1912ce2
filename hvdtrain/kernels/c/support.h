/* The fixed part of every kernel library. REAL_BYTES, CHANNELS, L_MAX and KNOTS are defined before it. */
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define REGISTER_LANES (64 / REAL_BYTES)
#elif defined(__AVX__)
#define REGISTER_LANES (32 / REAL_BYTES)
#else
#define REGISTER_LANES (16 / REAL_BYTES)
#endif

/* The widest vector that divides CHANNELS, the common divisor of all widths, so that no loop has a remainder. */
#if CHANNELS % REGISTER_LANES == 0
#define LANES REGISTER_LANES
#else
#define LANES (CHANNELS & -CHANNELS)
#endif

#if REAL_BYTES == 4
typedef float real;
#define MATH(name) name##f
#else
typedef double real;
#define MATH(name) name
#endif

typedef real vector __attribute__((vector_size(LANES * REAL_BYTES), aligned(REAL_BYTES), may_alias));
#define VECTOR_AT(address) (*(vector *)(address))
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#define INLINE static inline __attribute__((always_inline))

/* Every entry point has these parameters. `index` holds the pairs' atoms, or the atoms' species. */
#define KERNEL(name) void name(int64_t rows, int64_t others, int threads, const int64_t *index, real **arrays)

/* Runs the next statement once for each thread, with its share [begin, end) of `count` items. */
#define FOR_SHARES(count) \
    _Pragma("omp parallel for num_threads(threads) if(threads > 1)") \
    for (int share = 0; share < threads; share++) \
        for (int64_t begin = (count) * share / threads, end = (count) * (share + 1) / threads, once = 1; \
             once; once = 0)

int uses_threads(void) {
#ifdef _OPENMP
    return 1;
#else
    return 0;
#endif
}

/* Halves are added to each other, because adding lane after lane is one long chain of waiting. */
#define HALVE(name, lanes, next) \
    typedef real name##_half __attribute__((vector_size(lanes / 2 * REAL_BYTES), aligned(REAL_BYTES), may_alias)); \
    INLINE real name(const void *values) { \
        name##_half sum = ((const name##_half *)values)[0] + ((const name##_half *)values)[1]; \
        return next(&sum); \
    }
INLINE real sum_of_1(const void *values) { return *(const real *)values; }
HALVE(sum_of_2, 2, sum_of_1)
HALVE(sum_of_4, 4, sum_of_2)
HALVE(sum_of_8, 8, sum_of_4)
HALVE(sum_of_16, 16, sum_of_8)

/* It takes a pointer because GCC for Arm can crash on an under-aligned vector that is passed by value. */
INLINE real lane_sum(const vector *v) {
    return LANES == 16 ? sum_of_16(v) : LANES == 8 ? sum_of_8(v) : LANES == 4 ? sum_of_4(v)
         : LANES == 2 ? sum_of_2(v) : sum_of_1(v);
}

#if REAL_BYTES == 4
/* A call to expf would stop the compiler from vectorising the loop around it. */
INLINE float exponential(float x) {
    x = x < -80 ? -80 : x > 80 ? 80 : x;
    /* Adding 1.5 * 2^23 rounds x / ln 2 to an integer, and leaves that in the lowest bits. */
    union { float value; uint32_t bits; } power = {x * 1.44269504f + 12582912.0f};
    float n = power.value - 12582912.0f;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts, of which the first is exact */
    power.bits = (power.bits + 127) << 23;
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    return power.value * (1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail))));
}
#else
#define exponential exp
#endif

/* Convolution. Each thread owns a range of atoms and visits every pair that touches it. What belongs to
 * another thread is written to a spare buffer, so there are no locks, and the order of every sum is the
 * same for any number of threads. Pairs go through the paths a tile at a time, to stay in the cache. */
#define TILE 32
typedef struct { int64_t pair, first, second, knot; int owns_first, owns_second; } Visit;

/* The first number of a pair's geometry is its length. Pairs beyond the cutoff add nothing, and are passed over.
 * Other threads' pairs count towards a tile's end, because several paths add to one adjoint, tile by tile. */
static int next_tile(Visit *tile, int64_t *next, int64_t pairs, const int64_t *index, const real *geometry,
                     int64_t begin, int64_t end) {
    int count = 0;
    for (int seen = 0; *next < pairs && !(count && seen % TILE == 0); ++*next) {
        real length = geometry[*next * (L_MAX + 1) * (L_MAX + 1)];
        if (length >= 1) continue; /* a NaN is kept */
        int64_t first = index[*next], second = index[pairs + *next];
        int owns_first = begin <= first && first < end, owns_second = begin <= second && second < end;
        tile[count] = (Visit){*next, first, second, length < 1 ? (int64_t)(length * KNOTS) : 0, owns_first, owns_second};
        count += owns_first || owns_second;
        seen++;
    }
    return count;
}

INLINE void clear_rows(real *array, int64_t width, int64_t begin, int64_t end) {
    if (begin < end) memset(array + begin * width, 0, (end - begin) * width * sizeof(real));
}
