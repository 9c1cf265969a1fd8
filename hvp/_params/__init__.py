"""Which entries of the parameters count, and how trees and flat vectors correspond."""
