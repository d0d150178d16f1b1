# The one table of formats. Each row names a pair that multiplies, by the types in this folder's
# headers. Every backend gets its kernels for each row, and Python and the tests read the table too.
# A weight format's first row says how `moe` prepares its activations by default.
#          rows        weights
multiplies(Fp8_1x128   Fp8_1x128)
multiplies(Fp8_1x128   Fp8_128x128)
multiplies(BFloat16    Mxfp8)
multiplies(BFloat16    Mxfp4)
multiplies(Fp8_1x128   Mxfp4)
multiplies(Fp8PerToken Mxfp4)
multiplies(BFloat16    Nvfp4)
multiplies(Fp8PerToken Nvfp4)
multiplies(BFloat16    Int4_g32)
multiplies(Fp8PerToken Int4_g32)
multiplies(BFloat16    Int4_g64)
multiplies(Fp8PerToken Int4_g64)
multiplies(BFloat16    Int4_g128)
multiplies(Fp8PerToken Int4_g128)
multiplies(BFloat16    Plain)
