//! `warmlane trace`, and recording.
