//! The vectors to search: read from a `.npy` file, or generated.

use std::fs::File;
use std::io::{BufReader, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use npyz::half::f16;
use npyz::{NpyFile, Order};

pub const MOST_DIMENSIONS: usize = 16_384;
const MOST_ROWS: u64 = 0x7FFF_FFFF;

/// Rows of unit length, one after another. A row of zeros stays so, and scores 0.
pub struct Vectors {
    pub values: Vec<f32>,
    pub dimensions: usize,
}

impl Vectors {
    pub fn generate(rows: usize, dimensions: usize, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut values: Vec<f32> = (0..rows * dimensions).map(|_| rng.f32() - 0.5).collect();
        values
            .chunks_mut(dimensions)
            .for_each(|row| _ = normalise(row));
        Self { values, dimensions }
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path).with_context(|| format!("cannot read vectors from {path:?}"))
    }

    fn parse(path: &Path) -> Result<Self> {
        let file =
            NpyFile::new(BufReader::new(File::open(path)?)).context("it is not a .npy file")?;
        let &[rows, dimensions] = file.shape() else {
            bail!(
                "its shape is {:?}, and must be rows by dimensions",
                file.shape()
            );
        };
        ensure!(
            rows > 0 && dimensions > 0,
            "it is empty: its shape is [{rows}, {dimensions}]"
        );
        ensure!(rows <= MOST_ROWS, "it has over {MOST_ROWS} rows");
        let rows = rows as usize;
        let dimensions = dimensions as usize;
        let order = file.order();
        ensure!(
            dimensions <= MOST_DIMENSIONS,
            "it has over {MOST_DIMENSIONS} dimensions"
        );
        let values: std::io::Result<Vec<f32>> = match file.try_data::<f32>() {
            Ok(values) => values.collect(),
            Err(file) => match file.try_data::<f64>() {
                Ok(values) => values.map(|value| Ok(value? as f32)).collect(),
                Err(file) => {
                    let values = file
                        .data::<f16>()
                        .context("it must hold float16, float32 or float64")?;
                    values.map(|value| Ok(value?.to_f32())).collect()
                }
            },
        };
        let mut values = values.map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => anyhow!("it is cut short"),
            _ => error.into(),
        })?;
        if order == Order::Fortran {
            let at = |i: usize| values[i % dimensions * rows + i / dimensions];
            values = (0..values.len()).map(at).collect();
        }
        for (number, row) in values.chunks_mut(dimensions).enumerate() {
            ensure!(
                normalise(row).is_finite(),
                "row {number} has a NaN, an infinity or a value too large for float32"
            );
        }
        Ok(Self { values, dimensions })
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.dimensions
    }
}

/// Scales a vector to unit length, and returns the length that it had.
pub fn normalise(vector: &mut [f32]) -> f64 {
    let length = vector
        .iter()
        .map(|&x| f64::from(x).powi(2))
        .sum::<f64>()
        .sqrt();
    if length > 0.0 {
        vector
            .iter_mut()
            .for_each(|x| *x = (f64::from(*x) / length) as f32);
    }
    length
}
