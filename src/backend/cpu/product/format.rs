//! How each type of floating-point weights is read and multiplied.

use crate::cpu::simd::Simd;
#[cfg(target_arch = "x86_64")]
use crate::cpu::simd::{Avx512, Bf16Pairs};

pub type Floats<F> = <<F as Format>::Simd as Simd>::Floats;

/// How a step of a dot product reads and multiplies one type of weights.
pub trait Format: Copy + Sync {
    type Simd: Simd;
    /// A block's scale, ready to apply. Types that have no scales leave it empty.
    type Scale: Copy;
    /// The format of what [`Format::read`] gives, if that has to be stored.
    type Plain: Format;
    const SCALED: bool = size_of::<Self::Scale>() > 0;
    const WEIGHT_BYTES: usize;
    /// Columns in a step. Their activations fill a vector.
    const STEP: usize = Self::Simd::LANES;
    /// Columns in a span: long beside its sums across lanes, yet short enough that a tile's
    /// activations stay in the first-level cache while weights pass by.
    const SPAN: usize = 1024;

    fn simd(self) -> Self::Simd;
    fn plain(self) -> Self::Plain;
    fn scale(self, scale: f32) -> Self::Scale;

    /// # Safety
    /// A step of weights is readable.
    unsafe fn read(self, weights: *const u8, scale: Self::Scale) -> Floats<Self>;

    #[inline(always)]
    fn enter(self, kernel: impl FnOnce()) {
        self.simd().enter(kernel);
    }

    #[inline(always)]
    fn mul_add(self, w: Floats<Self>, x: Floats<Self>, sum: Floats<Self>) -> Floats<Self> {
        self.simd().mul_add(w, x, sum)
    }
}

/// Defines a format whose weights become f32 as they are read.
macro_rules! widened {
    ($name:ident, $bytes:literal, $read:ident) => {
        #[derive(Clone, Copy)]
        pub struct $name<S>(pub S);

        impl<S: Simd> Format for $name<S> {
            type Simd = S;
            type Scale = ();
            type Plain = F32<S>;
            const WEIGHT_BYTES: usize = $bytes;

            #[inline(always)]
            fn simd(self) -> S {
                self.0
            }

            fn plain(self) -> F32<S> {
                F32(self.0)
            }

            #[inline(always)]
            fn scale(self, _: f32) {}

            #[inline(always)]
            unsafe fn read(self, weights: *const u8, (): ()) -> S::Floats {
                // SAFETY: the caller vouches for the bytes.
                unsafe { self.0.$read(weights) }
            }
        }
    };
}
widened!(F32, 4, read);
widened!(F16, 2, read_f16);
widened!(Bf16, 2, read_bf16);

#[cfg(target_arch = "x86_64")]
impl Format for Bf16Pairs {
    type Simd = Avx512;
    type Scale = ();
    type Plain = Self;
    const WEIGHT_BYTES: usize = 2;
    const STEP: usize = 2 * Avx512::LANES;
    const SPAN: usize = 2048;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.base()
    }

    fn plain(self) -> Self {
        self
    }

    #[inline(always)]
    fn scale(self, _: f32) {}

    #[inline(always)]
    unsafe fn read(self, weights: *const u8, (): ()) -> Floats<Self> {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.base().read(weights) }
    }

    #[inline(always)]
    fn enter(self, kernel: impl FnOnce()) {
        Bf16Pairs::enter(self, kernel);
    }

    #[inline(always)]
    fn mul_add(self, w: Floats<Self>, x: Floats<Self>, sum: Floats<Self>) -> Floats<Self> {
        self.dot(w, x, sum)
    }
}

/// FP8, whose weights become f32 and are multiplied by their scale.
#[derive(Clone, Copy)]
pub struct Fp8<S>(pub S);

impl<S: Simd> Format for Fp8<S> {
    type Simd = S;
    type Scale = S::Floats;
    type Plain = F32<S>;
    const WEIGHT_BYTES: usize = 1;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    fn plain(self) -> F32<S> {
        F32(self.0)
    }

    #[inline(always)]
    fn scale(self, scale: f32) -> S::Floats {
        self.0.splat(256.0 * scale)
    }

    #[inline(always)]
    unsafe fn read(self, weights: *const u8, scale: S::Floats) -> S::Floats {
        // SAFETY: the caller vouches for the bytes.
        self.0.mul(unsafe { self.0.read_e4m3(weights) }, scale)
    }
}

/// FP8, whose scaled weights are rounded to bf16 and multiplied in pairs.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub struct Fp8Pairs(pub Bf16Pairs);

#[cfg(target_arch = "x86_64")]
impl Format for Fp8Pairs {
    type Simd = Avx512;
    type Scale = [<Avx512 as Simd>::Words; 2];
    type Plain = Bf16Pairs;
    const WEIGHT_BYTES: usize = 1;
    const STEP: usize = Bf16Pairs::STEP;
    const SPAN: usize = Bf16Pairs::SPAN;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0.base()
    }

    fn plain(self) -> Bf16Pairs {
        self.0
    }

    #[inline(always)]
    fn scale(self, scale: f32) -> Self::Scale {
        self.0.e4m3_tables(scale)
    }

    #[inline(always)]
    unsafe fn read(self, weights: *const u8, tables: Self::Scale) -> Floats<Self> {
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.0.read_e4m3(weights, tables) }
    }

    #[inline(always)]
    fn enter(self, kernel: impl FnOnce()) {
        self.0.enter(kernel);
    }

    #[inline(always)]
    fn mul_add(self, w: Floats<Self>, x: Floats<Self>, sum: Floats<Self>) -> Floats<Self> {
        self.0.dot(w, x, sum)
    }
}
