// Python upcasts float16 rows on the CPU, so this type only has to compile.
#pragma once

using __half = float;
