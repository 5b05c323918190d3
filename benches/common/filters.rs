//! Choosing from a benchmark's table of cases by name.

use anyhow::{Result, ensure};

pub trait Named {
    fn name(&self) -> &str;
}

/// All cases if there is no filter. A filter is a whole name, or what comes before a hyphen in one.
pub fn chosen<'a, C: Named>(cases: &'a [C], filters: &[String]) -> Result<Vec<&'a C>> {
    let matches = |case: &C, filter: &String| {
        let rest = case.name().strip_prefix(filter);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    };
    for filter in filters {
        let known = cases.iter().any(|case| matches(case, filter));
        ensure!(
            known,
            "no case `{filter}`; choose from {}",
            case_names(cases)
        );
    }
    let wanted = |case: &&C| filters.is_empty() || filters.iter().any(|f| matches(case, f));
    Ok(cases.iter().filter(wanted).collect())
}

pub fn case_names(cases: &[impl Named]) -> String {
    let names: Vec<_> = cases.iter().map(Named::name).collect();
    names.join(", ")
}
