// Attention over the caches of several sequences.
#pragma once

#include "cache.h"

namespace edge {

// Gives [rows][query heads * size]; if `wanted_only`, for the wanted rows alone. `caches` has one for each segment.
void attend(const Pass& pass, std::span<const Cache> caches, Projected queries, bool wanted_only, float* attended);

}  // namespace edge
