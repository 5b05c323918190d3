//! Choosing from a benchmark's table of cases by name.

use anyhow::{Result, ensure};

use crate::cases::{CASES, Case};

/// All cases if there is no filter. A filter is a whole name, or what comes before a hyphen in one.
pub fn chosen(filters: &[String]) -> Result<Vec<&'static Case>> {
    let matches = |case: &Case, filter: &String| {
        let rest = case.name.strip_prefix(filter);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
    };
    for filter in filters {
        let known = CASES.iter().any(|case| matches(case, filter));
        ensure!(known, "no case `{filter}`; choose from {}", case_names());
    }
    let wanted = |case: &&Case| filters.is_empty() || filters.iter().any(|f| matches(case, f));
    Ok(CASES.iter().filter(wanted).collect())
}

pub fn case_names() -> String {
    let names: Vec<_> = CASES.iter().map(|case| case.name).collect();
    names.join(", ")
}
