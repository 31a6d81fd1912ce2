/* A linear map with a table for each species. It follows product.h. An atom has `components` rows of `height`
 * inputs and of `width` outputs. Atoms of one species are copied together, a chunk at a time, for one product. */
#define CHUNK 96

typedef struct {
    real *inputs, *tables, *outputs;
    int64_t components, height, width, atoms, kinds;
    const int64_t *species;
} Connection;

static int next_chunk(int64_t *chunk, int64_t *next, int64_t end, const Connection c, int64_t kind) {
    int count = 0;
    for (; *next < end && count < CHUNK; ++*next)
        if (c.species[*next < c.atoms ? *next : *next - c.atoms] == kind) chunk[count++] = *next;
    return count;
}

static void gather(real *together, const real *apart, int64_t size, const int64_t *chunk, int count) {
    for (int n = 0; n < count; n++) memcpy(together + n * size, apart + chunk[n] * size, size * sizeof(real));
}

/* For the atoms [begin, end). */
static __attribute__((noinline)) void add_to_atoms(const Connection c, int backward, int64_t begin, int64_t end) {
    int64_t depth = backward ? c.width : c.height, columns = backward ? c.height : c.width, chunk[CHUNK];
    int64_t size = c.components * columns;
    real *left = allocate(CHUNK * c.components * (depth + columns)), *result = left + CHUNK * c.components * depth;
    for (int64_t kind = 0; kind < c.kinds; kind++)
        for (int64_t next = begin, count; (count = next_chunk(chunk, &next, end, c, kind));) {
            gather(left, backward ? c.outputs : c.inputs, c.components * depth, chunk, count);
            const real *table = c.tables + kind * depth * columns;
            (backward ? by_transpose : multiply)(
                (Product){count * c.components, depth, columns, depth, 1, left, table, result, 1, 0}, 1);
            for (int n = 0; n < count; n++)
                for (int64_t j = 0; j < size; j += LANES)
                    VECTOR_AT((backward ? c.inputs : c.outputs) + chunk[n] * size + j) += VECTOR_AT(result + n * size + j);
        }
    free(left);
}

INLINE void add_to_outputs(const Connection c, int64_t begin, int64_t end) { add_to_atoms(c, 0, begin, end); }
INLINE void add_to_inputs(const Connection c, int64_t begin, int64_t end) { add_to_atoms(c, 1, begin, end); }

/* For the species [begin, end). The inputs and outputs are stacks, which hold every atom twice. */
static __attribute__((noinline)) void add_to_tables(const Connection c, int64_t begin, int64_t end) {
    int64_t chunk[CHUNK];
    real *left = allocate(CHUNK * c.components * (c.height + c.width)), *right = left + CHUNK * c.components * c.height;
    for (int64_t kind = begin; kind < end; kind++)
        for (int64_t next = 0, count; (count = next_chunk(chunk, &next, 2 * c.atoms, c, kind));) {
            gather(left, c.inputs, c.components * c.height, chunk, count);
            gather(right, c.outputs, c.components * c.width, chunk, count);
            real *table = c.tables + kind * c.height * c.width;
            multiply((Product){c.height, count * c.components, c.width, 1, c.height, left, right, table, 1, 1}, 1);
        }
    free(left);
}
