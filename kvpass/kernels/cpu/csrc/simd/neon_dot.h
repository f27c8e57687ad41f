// NEON with the dot product extension, for quantised weights. Every other product is fp32.
#pragma once

#include "neon_common.h"
#include "byte_dot_sdot.h"

namespace kvpass::KVPASS_VARIANT {
using RoundedDot = FloatDot;
}
