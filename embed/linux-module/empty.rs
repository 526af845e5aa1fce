//! Cargo builds dependencies only for a package that has a library.

#![no_std]
