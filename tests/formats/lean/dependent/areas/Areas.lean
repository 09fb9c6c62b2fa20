import Shapes

def Big (n : Nat) : Prop := 100 < n

theorem honest (n : Nat) : square (dozen n) = dozen n * (12 * n) := sorry
theorem imported : square 1 = 1 := sorry
theorem on_sorry : square 2 = 5 := sorry
theorem on_axiom : square 2 = 6 := sorry
theorem supplied : Big 1 := sorry
