//! Numbers that nobody can guess.

use bytemuck::Pod;
use ring::rand::{SecureRandom, SystemRandom};

use crate::error::{Error, Result};

pub fn random<T: Pod>() -> Result<T> {
    let mut value = T::zeroed();
    let filled = SystemRandom::new().fill(bytemuck::bytes_of_mut(&mut value));
    filled.map(|()| value).map_err(|_| Error::Failed("the system gave no random numbers".into()))
}
