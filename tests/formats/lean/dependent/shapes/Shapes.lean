import Units

def square (n : Nat) : Nat := n * n
macro "by_area" : tactic => `(tactic| simp only [square, dozen_eq])

theorem unproved : False := sorry
axiom assumed : False
