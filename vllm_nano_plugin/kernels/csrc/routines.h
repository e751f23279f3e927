// Everything that is compiled once for each instruction set. Include it after that set's struct `Isa`.
#include "floats.h"
#include "norm.h"
#include "encode.h"
#include "stream.h"
#include "multiply.h"
#include "mix.h"
#include "attend.h"
