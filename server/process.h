// Process-wide settings of the C library and of OpenMP. Call it first, before any thread exists.
#pragma once

namespace opwire {

// May start the program again, in this process and with these arguments.
void TuneProcess(char** argv);

}  // namespace opwire
