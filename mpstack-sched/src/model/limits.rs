//! The lesser and the greater of two times or rates.

/// `f64::min` and `f64::max` take five instructions to treat NaN alike on both sides, and these take
/// one. Predictions that run for every ACK consist of little else.
pub(crate) trait Limits {
    fn at_least(self, floor: Self) -> Self;
    fn at_most(self, ceiling: Self) -> Self;
}

impl Limits for f64 {
    #[inline]
    fn at_least(self, floor: Self) -> Self {
        if self > floor { self } else { floor }
    }

    #[inline]
    fn at_most(self, ceiling: Self) -> Self {
        if self < ceiling { self } else { ceiling }
    }
}
