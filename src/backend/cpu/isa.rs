//! Which instructions the kernels run on, decided at run time.

#[cfg(target_arch = "aarch64")]
use super::simd::Neon;
use super::simd::Portable;
#[cfg(target_arch = "x86_64")]
use super::simd::{Avx2, Avx512, Bf16Pairs};
use queuellm_base::error::{Result, bad_input};

/// An instruction set that there are kernels for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Isa {
    Avx512,
    Avx2,
    Neon,
    Portable,
}

impl Isa {
    /// The fastest first.
    pub const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];
}

/// An instruction set that this CPU has, with the proof.
#[derive(Debug, Clone, Copy)]
pub enum Detected {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512, Option<Bf16Pairs>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    /// Only quantised products have a use for the second, and it changes none of their bits.
    #[cfg(target_arch = "aarch64")]
    Neon(Neon<false>, Option<Neon<true>>),
    Portable(Portable),
}

impl Detected {
    /// The one that is asked for, or else the fastest.
    pub fn new(wanted: Option<Isa>) -> Result<Self> {
        match wanted {
            Some(isa) => Self::detect(isa)
                .ok_or_else(|| bad_input!("this CPU lacks instructions that {isa:?} kernels need")),
            None => {
                Ok(Isa::ALL.into_iter().find_map(Self::detect).unwrap_or(Self::Portable(Portable)))
            }
        }
    }

    fn detect(isa: Isa) -> Option<Self> {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => Avx512::detect().map(|simd| Self::Avx512(simd, Bf16Pairs::detect())),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => Avx2::detect().map(Self::Avx2),
            #[cfg(not(target_arch = "x86_64"))]
            Isa::Avx512 | Isa::Avx2 => None,
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => Neon::detect().map(|simd| Self::Neon(simd, Neon::detect())),
            #[cfg(not(target_arch = "aarch64"))]
            Isa::Neon => None,
            Isa::Portable => Some(Self::Portable(Portable)),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_, Some(_)) => "avx512bf16",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_, None) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(..) => "neon",
            Self::Portable(_) => "portable",
        }
    }

    /// Whether BF16 weights are multiplied by activations that are rounded to bf16.
    pub fn multiplies_bf16(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_, pairs) => pairs.is_some(),
            _ => false,
        }
    }
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`](super::simd::Simd) of a [`Detected`].
macro_rules! with_simd {
    ($simd:ident = $detected:expr, $body:expr) => {
        match $detected {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::isa::Detected::Avx512($simd, _) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::isa::Detected::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::isa::Detected::Neon($simd, _) => $body,
            $crate::cpu::isa::Detected::Portable($simd) => $body,
        }
    };
}
pub(super) use with_simd;
