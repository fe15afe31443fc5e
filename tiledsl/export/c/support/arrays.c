/* Checking arrays: the facts that the kernel was compiled for, and overlaps. */

typedef struct {
    const char *name;
    int rank;
    int64_t element_bytes;
    CUdeviceptr data;
    const int64_t *shape, *strides;
} td_array;

enum { TD_ALIGNED = 1, TD_WHOLE = 2, TD_MAPPABLE = 4, TD_EVEN = 8 };

/* No memory is this large, and below it no sum in this file overflows. */
#define TD_MAX_BYTES (INT64_C(1) << 60)

static inline bool td_is_empty(const td_array *x) { return td_product(x->shape, x->rank, 1) == 0; }

static inline CUresult td_check_size(const td_array *x, int axis, int64_t wanted, const char *reason) {
    if (x->shape[axis] == wanted) return CUDA_SUCCESS;
    return td_refuse("`%s.shape[%d]` is %lld, but must be %lld%s", x->name, axis, (long long)x->shape[axis],
                     (long long)wanted, reason);
}

/* The stride of an axis whose size is at most 1 never matters, so it satisfies every fact. */
static inline CUresult td_check_layout(const td_array *x, unsigned alignment, int unit_axis, int facts) {
    bool aligned = x->data % 16 == 0, mappable = true, even = x->data % (2 * x->element_bytes) == 0;
    int64_t reach = 0;
    for (int axis = 0; axis < x->rank; axis++) {
        const int64_t size = x->shape[axis], stride = x->strides[axis];
        if (size < 0) return td_refuse("`%s.shape[%d]` is negative", x->name, axis);
        mappable &= size < TD_MAX_MAP_SIZE;
        even &= axis == unit_axis ? size % 2 == 0 : size <= 1 || stride % 2 == 0;
        if (size <= 1) continue;
        const int64_t steps[] = {size - 1, td_count(stride < 0 ? 0 - (uint64_t)stride : (uint64_t)stride)};
        const int64_t bytes = td_product(steps, 2, x->element_bytes);
        if (bytes > TD_MAX_BYTES - reach) return td_refuse("`%s` is larger than any memory", x->name);
        reach += bytes;
        if (axis == unit_axis && stride != 1) return td_refuse("`%s` must have stride 1 along axis %d", x->name, axis);
        if (axis == unit_axis) continue;
        aligned &= stride * x->element_bytes % 16 == 0;
        mappable &= stride > 0 && stride * x->element_bytes < TD_MAX_MAP_STRIDE;
    }
    if (!td_is_empty(x) && !x->data) return td_refuse("`%s` is a null pointer", x->name);
    if (!td_is_empty(x) && x->data % alignment) return td_refuse("`%s` is not aligned to %u bytes", x->name, alignment);
    if (facts & (TD_ALIGNED | TD_MAPPABLE) && !aligned)
        return td_refuse("`%s` must have its address and strides aligned to 16 bytes", x->name);
    if (facts & TD_WHOLE && (unit_axis < 0 || x->shape[unit_axis] % 16 * x->element_bytes % 16))
        return td_refuse("`%s` must have rows that are a multiple of 16 bytes", x->name);
    if (facts & TD_MAPPABLE && !mappable)
        return td_refuse("`%s` must have positive strides below 2^40 bytes, and sizes below 2^31", x->name);
    if (facts & TD_EVEN && !even)
        return td_refuse("`%s` must have its address, strides and rows in multiples of two elements", x->name);
    return CUDA_SUCCESS;
}

static inline CUresult td_check_same(const td_array *x, const td_array *y) {
    bool same = x->data == y->data;
    for (int axis = 0; axis < x->rank; axis++)
        same &= x->shape[axis] == y->shape[axis] && (x->shape[axis] <= 1 || x->strides[axis] == y->strides[axis]);
    return same ? CUDA_SUCCESS : td_refuse("`%s` must be the same array as `%s`", x->name, y->name);
}

/* Bounds alone would refuse two column ranges of one matrix. Exactly, arrays meet if some number of steps along each
 * of their axes adds up to the distance between them. That is NP-hard, but views made by slicing take a few tries. */
typedef struct {
    int64_t stride, most;
} td_term;

typedef struct {
    td_term terms[2 * TD_MAX_RANK]; /* By falling stride, in bytes. */
    int length;
    long tries;
} td_sum;

enum { TD_APART, TD_MEET, TD_UNKNOWN };
#define TD_MAX_TRIES 1000000

static inline void td_add_term(td_sum *sum, td_term term, bool merge) {
    int at = 0;
    while (at < sum->length && sum->terms[at].stride > term.stride) at++;
    if (merge && (term.stride == 0 || term.most == 0)) return;
    if (merge && at < sum->length && sum->terms[at].stride == term.stride) {
        sum->terms[at].most += term.most;
        return;
    }
    for (int later = sum->length++; later > at; later--) sum->terms[later] = sum->terms[later - 1];
    sum->terms[at] = term;
}

/* Adds the axes of an array, and gives the offsets from its address of its first element and of its last. */
static inline void td_add_axes(td_sum *sum, const td_array *x, bool merge, int64_t *first, int64_t *last) {
    *first = *last = 0;
    for (int axis = 0; axis < x->rank; axis++) {
        if (x->shape[axis] <= 1) continue;
        const int64_t stride = x->strides[axis] * x->element_bytes, most = x->shape[axis] - 1;
        *(stride < 0 ? first : last) += stride * most;
        td_add_term(sum, (td_term){stride < 0 ? -stride : stride, most}, merge);
    }
}

/* Whether the terms from `at` on can add up to something from `low` to `high`. */
static inline int td_reaches(td_sum *sum, int at, int64_t low, int64_t high) {
    if (at == sum->length || high < 0) return low <= 0 && high >= 0 ? TD_MEET : TD_APART;
    if (++sum->tries > TD_MAX_TRIES) return TD_UNKNOWN;
    const td_term term = sum->terms[at];
    int64_t rest = 0, divisor = term.stride;
    for (int later = at + 1; later < sum->length; later++) {
        int64_t other = sum->terms[later].stride;
        rest += other * sum->terms[later].most;
        while (other) {
            const int64_t remainder = divisor % other;
            divisor = other, other = remainder;
        }
    }
    if (high - high % divisor < low) return TD_APART;
    const int64_t most = high / term.stride < term.most ? high / term.stride : term.most;
    for (int64_t steps = low > rest ? (low - rest - 1) / term.stride + 1 : 0; steps <= most; steps++) {
        const int found = td_reaches(sum, at + 1, low - steps * term.stride, high - steps * term.stride);
        if (found != TD_APART) return found;
    }
    return TD_APART;
}

static inline CUresult td_refuse_overlap(int found, const td_array *written, const td_array *other) {
    if (found == TD_APART) return CUDA_SUCCESS;
    const char *verb = found == TD_MEET ? "overlaps" : "has strides too irregular to show that it does not overlap";
    if (!other) return td_refuse("`%s` is written, but %s itself", written->name, verb);
    return td_refuse("`%s` is written, but %s `%s`", written->name, verb, other->name);
}

static inline CUresult td_check_apart(const td_array *x, const td_array *y) {
    if (td_is_empty(x) || td_is_empty(y)) return CUDA_SUCCESS;
    td_sum sum = {.length = 0};
    int64_t x_first, x_last, y_first, y_last;
    td_add_axes(&sum, x, true, &x_first, &x_last);
    td_add_axes(&sum, y, true, &y_first, &y_last);
    /* Steps up from the first element of x and down from the last of y must close the gap, to within an element. */
    const int64_t gap = (int64_t)(y->data + (uint64_t)y_last - x->data - (uint64_t)x_first);
    if (gap < -TD_MAX_BYTES || gap > 3 * TD_MAX_BYTES) return CUDA_SUCCESS;
    return td_refuse_overlap(td_reaches(&sum, 0, gap - x->element_bytes + 1, gap + y->element_bytes - 1), x, y);
}

/* Of the axes on which two positions differ, take that with the largest stride: at least one step along it must be
 * undone by steps, either way, along those after it. */
static inline CUresult td_check_itself(const td_array *x) {
    if (td_is_empty(x)) return CUDA_SUCCESS;
    td_sum axes = {.length = 0};
    int64_t first, last, reach = 0;
    td_add_axes(&axes, x, false, &first, &last);
    for (int at = axes.length - 1; at >= 0; at--) {
        const td_term term = axes.terms[at];
        if (term.stride <= reach) {
            td_sum sum = {.length = 0};
            td_add_term(&sum, (td_term){term.stride, term.most - 1}, true);
            for (int later = at + 1; later < axes.length; later++)
                td_add_term(&sum, (td_term){axes.terms[later].stride, 2 * axes.terms[later].most}, true);
            TD_TRY(td_refuse_overlap(td_reaches(&sum, 0, reach - term.stride, reach - term.stride), x, NULL));
        }
        reach += term.stride * term.most;
    }
    return CUDA_SUCCESS;
}
