//! Reading vectors from files.

use npyz::{Order, WriterBuilder};

use crate::vectors::Vectors;

fn npy<T: npyz::AutoSerialize + Copy>(shape: &[u64], order: Order, values: &[T]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let options = npyz::WriteOptions::new().default_dtype();
    let mut writer = options
        .shape(shape)
        .order(order)
        .writer(&mut bytes)
        .begin_nd()
        .unwrap();
    writer.extend(values.iter().copied()).unwrap();
    writer.finish().unwrap();
    bytes
}

#[test]
fn npy_files_load_or_say_why_not() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        Vectors::read(file.path())
            .map(|vectors| vectors.values)
            .map_err(|error| format!("{error:#}"))
    };
    let rows = [3.0, 4.0, 0.0, 0.0, 0.0, -2.0_f32];
    let unit = vec![0.6, 0.8, 0.0, 0.0, 0.0, -1.0];
    let whole = npy(&[3, 2], Order::C, &rows);
    assert_eq!(read(&whole), Ok(unit.clone()));
    assert_eq!(
        read(&npy(
            &[3, 2],
            Order::C,
            &rows.map(npyz::half::f16::from_f32)
        )),
        Ok(unit.clone())
    );
    assert_eq!(
        read(&npy(
            &[3, 2],
            Order::Fortran,
            &[3.0, 0.0, 0.0, 4.0, 0.0, -2.0_f64]
        )),
        Ok(unit)
    );

    for (bytes, words) in [
        (b"1, 2".to_vec(), "not a .npy file"),
        (whole[..whole.len() - 1].to_vec(), "cut short"),
        (npy(&[6], Order::C, &rows), "shape is [6]"),
        (npy::<f32>(&[0, 2], Order::C, &[]), "shape is [0, 2]"),
        (npy(&[1, 1], Order::C, &[1_i32]), "must hold float"),
        (npy(&[2, 1], Order::C, &[1.0, f32::NAN]), "row 1 has a NaN"),
        (npy(&[1, 1], Order::C, &[1e39_f64]), "too large for float32"),
        (npy::<f32>(&[0, 2], Order::C, &[]), "it is empty"),
    ] {
        assert!(
            read(&bytes).is_err_and(|why| why.contains(words)),
            "{words}"
        );
    }
    assert!(
        Vectors::read("absent.npy".as_ref())
            .is_err_and(|why| why.to_string().contains("absent.npy"))
    );
}
