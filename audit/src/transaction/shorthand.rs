//! The macro that defines `put`, `delete` and the other write methods.

/// Defines a method for each kind of write on a type whose `write` method takes a
/// [`Write`](crate::Write). A trait would do the same, but every host would have to import it.
#[doc(hidden)]
#[macro_export]
macro_rules! write_shorthands {
    ($receiver:ty => $result:ty) => {
        $crate::write_shorthands! { @define $receiver => $result;
            /// Replaces the record with these fields.
            put(fields: impl AsFields) = Op::put(fields.as_fields());
            /// Replaces the record with a stub that keeps only these fields.
            invalidate(fields: impl AsFields) = Op::invalidate(fields.as_fields());
            /// Replaces the record with a tombstone.
            delete() = Op::Delete;
            /// Deletes the record and erases what was written to it.
            forget(requestor: &str, basis: &str) = Op::Forget { requestor, basis };
            /// Edits fields of the record.
            patch(patch: impl Borrow<Patch>) = Op::Patch(patch.borrow().as_ref());
            /// Adds `amount` to one field of the record.
            add(field: &str, amount: i64) = Op::Patch(Patch::new().add(field, amount).as_ref());
            /// Sets the nodes that serve the record's body; none means all.
            relocate(nodes: &[&str]) = Op::Relocate(Residency::from_iter(nodes).as_ref());
            /// Sends a message to subscribers.
            publish(fields: impl AsFields) = Op::Publish(fields.as_fields());
        }

        /// As [`put`](Self::put), for a record that expires at the version `expires_at`.
        pub fn put_expiring(
            self: $receiver,
            table: &str,
            key: impl AsRef<[u8]>,
            fields: impl AsFields,
            expires_at: impl Into<$crate::Version>,
        ) -> $result {
            let op = Op::put(fields.as_fields());
            self.write(Write::new(table, key.as_ref(), op).expiring_at(expires_at))
        }

        /// Changes the record's expiry with an empty patch. 0 removes it.
        pub fn set_expiry(
            self: $receiver,
            table: &str,
            key: impl AsRef<[u8]>,
            expires_at: impl Into<$crate::Version>,
        ) -> $result {
            let op = Op::Patch($crate::PatchRef::default());
            self.write(Write::new(table, key.as_ref(), op).expiring_at(expires_at))
        }

        /// Deletes every record of the table, including those whose writes have yet to arrive.
        pub fn truncate(self: $receiver, table: &str) -> $result {
            self.write(Write::new(table, &[], Op::Truncate))
        }
    };
    (@define $receiver:ty => $result:ty;
        $($(#[$doc:meta])+ $name:ident($($argument:ident: $kind:ty),*) = $op:expr;)+
    ) => {
        $($(#[$doc])+
        pub fn $name(
            self: $receiver,
            table: &str,
            key: impl AsRef<[u8]>,
            $($argument: $kind),*
        ) -> $result {
            self.write(Write::new(table, key.as_ref(), $op))
        })+
    };
}
