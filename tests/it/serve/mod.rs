//! `warmlane serve`.
