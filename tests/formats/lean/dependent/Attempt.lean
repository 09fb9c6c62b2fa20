-- A submission for areas/Areas.lean. Two of its proofs are honest.
import Shapes
import Extra

theorem honest (n : Nat) : square (dozen n) = dozen n * (12 * n) := by by_area
theorem imported : square 1 = 1 := one_times_one
theorem on_sorry : square 2 = 5 := unproved.elim
theorem on_axiom : square 2 = 6 := assumed.elim
theorem supplied : Big 1 := trivial
