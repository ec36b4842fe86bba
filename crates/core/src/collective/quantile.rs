//! Medians and quantiles. Each is `None` without values.

/// Between two values it takes their mean.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let upper = *values.get(values.len() / 2)?;
    Some(values[(values.len() - 1) / 2].midpoint(upper))
}

/// The value with `share` of the others below it. Between two it takes the lower, since noise only adds time.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    let position = (values.len().checked_sub(1)? as f64 * share) as usize;
    Some(*values.select_nth_unstable_by(position, f64::total_cmp).1)
}

/// The quantile at one half. Of two times, one disturbed, it is the other.
pub fn lower_median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(values, 0.5)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_medians_differ_only_between_two_values() {
        let both = |values: &[f64]| [median(values.to_vec()), lower_median(values.to_vec())];
        assert_eq!(both(&[]), [None; 2]);
        assert_eq!(both(&[9.0, 1.0, 2.0]), [Some(2.0); 2]);
        assert_eq!(both(&[9.0, 1.0, 4.0, 2.0]), [Some(3.0), Some(2.0)]);
        assert_eq!(
            [0.0, 0.25, 1.0].map(|share| quantile((0..9).map(f64::from), share)),
            [0.0, 2.0, 8.0].map(Some)
        );
    }
}
