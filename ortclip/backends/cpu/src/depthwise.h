// A grouped convolution with too few outputs in a group to fill a vector. Its lanes are channels of several groups.
//
//     y[image][channel][y_places[i]] = bias[channel] + sum over the group's inputs and over k of
//         padded x[image][input][x_places[i] + x_taps[k]] * w[channel][input][w_taps[k]]
#pragma once

#include "formats.h"

// The outputs that read the same taps. Each output is in one phase.
typedef struct {
    ptrdiff_t *x_places, *y_places, *x_taps, *w_taps;
    size_t outputs, taps;
} Phase;

// Dense planes of `size` elements. The steps lead to the next image, channel and group; for w, group, output and input.
typedef struct {
    float *data;
    size_t size;
    ptrdiff_t steps[3];
} Planes;

typedef struct {
    Planes x, w, y;
    Format format;      // of y
    const float *bias;  // or NULL
    size_t images, groups, inputs, outputs;  // the last two in one group
    ptrdiff_t *padded_places;  // of x's elements in a plane of `padded_size`
    size_t padded_size, phase_count;
    Phase *phases;
} Depthwise;

Status *convolve_depthwise(Context *context, const Depthwise *depthwise);
