/* The choice of each token's experts. */
#pragma once

#include "operations.h"

struct choice {
    int32_t expert;
    float weight;
};

/* A token's `routing.chosen` experts. They are distinct and exist, whatever the logits hold. */
void route(const struct experts *experts, const float *logits, struct choice *choices);
