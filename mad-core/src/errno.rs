//! The error numbers that every error of this crate maps to.

code! {
    /// An error number with Linux's generic value, positive. A kernel returns its negation.
    pub struct Errno(i32) {
        ENOENT = 2, "ENOENT";
        EINTR = 4, "EINTR";
        EIO = 5, "EIO";
        EAGAIN = 11, "EAGAIN";
        ENOMEM = 12, "ENOMEM";
        EBUSY = 16, "EBUSY";
        ENODEV = 19, "ENODEV";
        EINVAL = 22, "EINVAL";
        EMSGSIZE = 90, "EMSGSIZE";
        EOPNOTSUPP = 95, "EOPNOTSUPP";
        ENETDOWN = 100, "ENETDOWN";
        ENETRESET = 102, "ENETRESET";
        ENOBUFS = 105, "ENOBUFS";
        EISCONN = 106, "EISCONN";
        ETIMEDOUT = 110, "ETIMEDOUT";
        ECANCELED = 125, "ECANCELED";
    }
}
