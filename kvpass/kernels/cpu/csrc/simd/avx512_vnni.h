// AVX-512 with VNNI, for quantised weights. Every other product is fp32.
#pragma once

#include "avx512_common.h"
#include "byte_dot_vnni.h"

namespace kvpass::KVPASS_VARIANT {
using RoundedDot = FloatDot;
}
