// AVX-512 without the BF16 extension: every product is fp32.
#pragma once

#include "avx512_common.h"

namespace kvpass::KVPASS_VARIANT {
using RoundedDot = FloatDot;
}
