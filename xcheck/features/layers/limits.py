"""Every limit by which a layer is found bad. Errors are root mean squares, as shares of a tensor's own."""

# What one sound op adds.
FLOAT32_KERNELS = 3e-5  # other orders of summation, and fast approximations
INTEGER_KERNELS = 1e-3  # 16-bit ops read from tables
FLOAT16_WEIGHTS = 6e-4
INT8_WEIGHTS = 0.02
JUMP = 5.0  # it seldom multiplies the error that it is given by more

# Simulated rounding gives a typical size. Real rounding stays below these multiples of it.
TENSOR_MARGIN, CHANNEL_MARGIN = 4.0, 8.0
MOST_FLOAT_NOISE = 32.0  # in float16 roundings of the weights: about that of bfloat16 or of 8 bits
REPRODUCED = 0.3  # an explanation reproduces an error if it leaves less than this share of it

# What a sound range may cut off, and a sound step round away.
MOST_CLIPPED, MOST_ROUNDED = 0.25, 0.35

# A rounding mode is named if the signed error is within this share of its own, and so many standard errors from none.
MODE_TOLERANCE, MODE_SURENESS = 0.35, 6.0

# Two runs of one thing.
SAME_RUN = 1e-4  # fused float32 kernels differ from separate ones by less
SAME_RECORD = 1e-3  # of a frame's range, on another machine
DRIFT = 3.0  # two sound runs of B lie within this multiple of B's distance from A

# Quantization ruins a model if it drowns the task's signal, and the outputs are at least this far off.
LEAST_RUIN = 0.1
BLAMED_COST = 0.95  # the layers at fault are the fewest that have this share of the summed squares of all costs
