use std::thread;

use ferrule_net::ErrorKind;

use super::*;

#[test]
fn messages_around_every_threshold_arrive_whole_and_in_order() {
    let near = |edge: usize| edge - 9..edge + 10;
    let sizes = (0..20).chain(near(512)).chain(near(16 * 1024 + 512)).chain(near(128 * 1024));
    let sizes: Vec<_> = sizes.chain([9 << 20, 0, 1, 3 << 20, 7]).collect();
    for settings in [&[], STRIPED] {
        let ((mut sender, mut receiver), sizes) = (pair(settings), &sizes);
        thread::scope(|scope| {
            scope.spawn(move || {
                for batch in sizes.chunks(29) {
                    let post = |&size| send(&mut *sender, &pattern(size, size)).unwrap();
                    let requests: Vec<_> = batch.iter().map(post).collect();
                    for (request, &size) in requests.into_iter().zip(batch) {
                        assert_eq!(wait(|| sender.test(request)).unwrap(), size);
                    }
                }
            });
            for &size in sizes {
                let message = receive(&mut *receiver, size + size % 3 * 100).unwrap();
                assert!(message == pattern(size, size), "the message of {size} bytes differs");
            }
        });
    }
}

#[test]
fn a_payload_arrives_whole_from_any_place_in_a_page() {
    let (mut sender, mut receiver) = pair(&[]);
    let bytes = pattern(3 * 4096, 0).leak();
    for payload in bytes.windows(3000).take(4096) {
        // SAFETY: the bytes live forever.
        let request = unsafe { sender.isend(Buffer::new(payload.as_ptr(), 3000, Region::NONE)) };
        let request = request.unwrap().unwrap();
        assert_eq!(wait(|| sender.test(request)).unwrap(), payload.len());
        assert!(receive(&mut *receiver, payload.len()).unwrap() == payload);
    }
}

#[test]
fn any_message_or_the_close_can_follow_any_run_of_tiny_ones() {
    for run in 0..12 {
        let (mut sender, mut receiver) = pair(&[]);
        for next in [0, 249, 504, 505, 2000, 40_000, 1] {
            for (seed, size) in std::iter::repeat_n(128, run).chain([next]).enumerate() {
                let request = send(&mut *sender, &pattern(size, seed)).unwrap();
                wait(|| sender.test(request)).unwrap();
                assert!(receive(&mut *receiver, size).unwrap() == pattern(size, seed), "{size}");
            }
        }
        drop(sender);
        assert_eq!(receive(&mut *receiver, 8).unwrap_err().kind(), ErrorKind::Closed);
    }
}

#[test]
fn what_was_sent_outlives_the_sender_and_then_its_close_is_reported() {
    for settings in [&[], STRIPED] {
        let (mut sender, mut receiver) = pair(settings);
        let message = pattern(140_000, 1);
        let request = send(&mut *sender, &message).unwrap();
        wait(|| sender.test(request)).unwrap();
        drop(sender);

        assert!(receive(&mut *receiver, message.len()).unwrap() == message);
        let error = receive(&mut *receiver, 8).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Closed);
        assert!(error.message().starts_with("receiving from 127.0.0.1:"), "{error}");
    }
}

#[test]
fn sending_to_a_closed_receiver_fails_without_a_signal() {
    // Rust programs ignore SIGPIPE; the C programs that load us do not.
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    for settings in [&[], STRIPED] {
        let (mut sender, _) = pair(settings);
        let outcome = wait::<()>(|| {
            let request = send(&mut *sender, &[0; 200_000])?;
            wait(|| sender.test(request)).map(|_| None)
        });
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Closed);
    }
}

#[test]
fn a_receive_that_is_too_small_names_both_sizes() {
    let (mut sender, mut receiver) = pair(&[]);
    let request = send(&mut *sender, &[1; 100]).unwrap();
    wait(|| sender.test(request)).unwrap();
    let error = receive(&mut *receiver, 99).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Truncated);
    assert!(error.message().ends_with("100 bytes to a receive of 99 bytes"), "{error}");
}

#[test]
fn a_request_that_is_not_in_flight_is_refused() {
    let (mut sender, _receiver) = pair(&[]);
    let request = send(&mut *sender, b"x").unwrap();
    wait(|| sender.test(request)).unwrap();
    assert_eq!(sender.test(request).unwrap_err().kind(), ErrorKind::InvalidArgument);
}
