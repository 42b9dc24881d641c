//! Reads the files in which people hold their fleets.
