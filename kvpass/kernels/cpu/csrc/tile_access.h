// Whether this process can use AMX's tiles, on a CPU that lists them.
#pragma once

#include <string>

namespace kvpass {

// Asks Linux for them and tries them. Returns why they cannot be used, or nothing. Not for two threads at
// once.
std::string obstacle_to_tiles();

}  // namespace kvpass
