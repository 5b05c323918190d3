//! Each command gives the right values, or a clear error.

mod arguments;
mod bad_input;
mod bad_parts;
mod chains;
mod combinators;
mod composing;
mod files;
mod finding_kernels;
mod graphs;
mod launching;
mod owned_transfers;
mod plain_slices;
mod results;
mod scattering;
mod transfers;
mod variables;
