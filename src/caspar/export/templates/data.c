// The tables and constants of the solve. Compilers read strings far more quickly than lists of numbers.
#include "platform.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The data are little-endian"
#endif

static const ALIGNED(64) union { char rows@shape@; double aligned; } data = {{
@strings@
}};
const char *const @name@_data = (const char *)&data;
